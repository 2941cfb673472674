pd_add_layer(engine pd_kvcache pd_base)
