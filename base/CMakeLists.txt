pd_add_layer(base Threads::Threads m)
# The CUDA module links its own copy.
set_target_properties(pd_base PROPERTIES POSITION_INDEPENDENT_CODE ON)
