---
# As a Windows editor saves it: a byte order mark, and CRLF.
run_dir: auto
group: "décodage 1"
arena.max: null
arena.segment: 1.048576e+06
arena.overcommit: off
arena.idle: 1d
spill.max: 1.5 GB
heap.max: 256M
pin.max: 1g
inbox.max: 3mib
cuda.device: none
paths: file,inline
ttl: 2h
spin: 500ns
checksum: no
insecure: 0
listen: none
advertise: ~
log.level: off
