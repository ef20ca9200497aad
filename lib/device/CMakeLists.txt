tensorferry_layer(device USES memory)
