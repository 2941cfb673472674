pd_add_layer(text pd_base dep::jansson dep::pcre2 dep::utf8proc)
