# Speech to text, with a picture as a hint of the subject. transcribe.py says how to run it.
version: 1
pipelines:
  omni:
    inputs:
      audio: {dtype: float32, shape: [-1]}    # Up to 30 s, at 16 kHz.
      image: {dtype: uint8, shape: [-1, -1, 3], optional: true}
    outputs:
      text: {dtype: strings, shape: [1]}
    stages:
      - name: ears
        handler: omni:Ears
        from: $client
        when: [audio]
        options: &speech {model: openai/whisper-tiny}
      - name: eyes
        handler: omni:Eyes
        from: $client
        when: [image]
        batch: {max: 16, wait: 5ms}
        options: {model: microsoft/resnet-50}
      - name: think
        handler: omni:Think
        from: [ears, eyes]
        join: true
        options: *speech
