tensorferry_layer(metrics USES base)
