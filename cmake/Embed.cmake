# cmake -DINPUT=FILE -DOUTPUT=FILE.c -DHEADER=FILE.h -DNAME=SYMBOL -P Embed.cmake: defines the pd_str that HEADER
# declares as the bytes of INPUT.
file(READ ${INPUT} hex HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes ${hex})
file(WRITE ${OUTPUT} "#include \"${HEADER}\"
static const unsigned char bytes[] = {${bytes}};
const pd_str ${NAME} = {(const char *)bytes, sizeof bytes};
")
