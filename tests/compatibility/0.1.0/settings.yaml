# Every setting, and none at its default.
shm_dir: /mnt/shm
spill_dir: /mnt/spill
run_dir: /run/ferry
group: staging
arena:
  max: 2GiB
  segment: 64Mi
  overcommit: true
  idle: 1m30s
spill.max: 10GB      # Nested and dotted keys mix.
spill.after: 250ms
heap: {max: 128m}
on_full: wait
pin.max: 0
cuda.device: cuda:1
paths: [shm, inline]
inbox.max: 1_048_576
ttl: 5 minutes 30s
send_timeout: 45
peer_timeout: 0.5
checksum: yes
lane: ring
spin: 200us
copy.threads: 4
listen: tcp://0.0.0.0:7000
advertise: tcp://decode.invalid:7001
insecure: on
curve:
  key: decode.key
  allow: allowed
metrics.listen: 127.0.0.1:9500
log:
  level: warning
  format: json
