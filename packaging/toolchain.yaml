# What the wheels are compiled with, and the libraries that they carry.
channels: [conda-forge]
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - pkg-config
  - cli11=2
  - cppzmq=4
  - fmt=9 # As in Debian 12. Later releases format fewer types.
  - gnutls
  - libfabric=1.15 # For its headers. The library is the host's, loaded at run time.
  - libgrpc=1.83
  - libmicrohttpd=1
  - nlohmann_json=3
  - openssl=3
  - prometheus-cpp=1
  - spdlog
  - xxhash
  - yaml-cpp
  - zeromq=4
