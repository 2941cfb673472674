pd_add_layer(kvcache pd_base dep::sodium)
