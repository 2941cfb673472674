pd_add_layer(attention pd_device)
# The CUDA module links the planning code.
set_target_properties(pd_attention PROPERTIES POSITION_INDEPENDENT_CODE ON)
