pipelines:
  p:
    stages:
      - name: a
        handler: handlers:describe
        options:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          layers: 30
          offset: -2
          temperature: 0.7
          epsilon: 1.0e-5
          greedy: true
          stream: false
          adapter: null
          quoted: ["no", "007", '1.5', ""]
          prompt: |
            Günaydın.
            Two lines.
          sampling: &sampling {top_k: 40, stop: ["</s>"]}
          again: *sampling
          empty: [[], {}]
