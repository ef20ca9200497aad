tensorferry_layer(metrics USES base LINKS PkgConfig::prometheus PkgConfig::microhttpd)
