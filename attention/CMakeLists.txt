pd_add_layer(attention pd_device)
