pd_add_layer(model pd_attention pd_device pd_base dep::jansson dep::sodium)
