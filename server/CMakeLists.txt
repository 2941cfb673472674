pd_add_layer(server pd_proto pd_engine pd_text pd_model pd_base dep::jansson dep::llhttp dep::nghttp2 dep::sodium dep::uv)
