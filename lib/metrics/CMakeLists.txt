tensorferry_layer(metrics USES io LINKS PkgConfig::prometheus PkgConfig::microhttpd)
