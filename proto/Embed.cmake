# cmake -DINPUT=FILE -DOUTPUT=FILE.c -P Embed.cmake: defines what proto/descriptors.h declares.
file(READ ${INPUT} hex HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes ${hex})
file(WRITE ${OUTPUT} "#include \"proto/descriptors.h\"
static const unsigned char bytes[] = {${bytes}};
const pd_str pd_proto_descriptors = {(const char *)bytes, sizeof bytes};
")
