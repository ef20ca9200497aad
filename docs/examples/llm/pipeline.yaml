# A language model, with prefill and decode as two stages. server.py says how to run it.
version: 1
pipelines:
  llm:
    inputs:
      prompt: {dtype: strings, shape: [1]}
    outputs:
      text: {dtype: strings, shape: [1]}
      finish_reason: {dtype: strings, shape: [1]}
      usage: {dtype: int64, shape: [2]}
    stages:
      - name: prefill
        handler: stages:Prefill
        options: &options
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cpu
      - name: decode
        handler: stages:Decode
        options: *options
        concurrency: 16
