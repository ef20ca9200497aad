# Three stages that each pass on what they are given. Run it with: tensorferry up echo.yaml
version: 1
pipelines:
  echo:
    stages:
      - name: first
        handler: echo
      - name: second
        handler: echo
      - name: third
        handler: echo
