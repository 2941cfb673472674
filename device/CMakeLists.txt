pd_add_layer(device pd_base ${CMAKE_DL_LIBS})
