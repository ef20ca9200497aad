# A stage that serves a trainer's latest weights. docs/weights.md says how to run it.
version: 1
pipelines:
  score:
    stages:
      - {name: score, handler: "stage:Score"}
