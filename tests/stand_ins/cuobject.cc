// NVIDIA's cuObject client is a C++ class. These functions let Python's ctypes reach its tokens.
#include <cuobjclient.h>

static cuObjClient &client() {
    // Tokens need none of the callbacks. The client is never destroyed, since its library may go first at the exit.
    static CUObjOps_t no_callbacks = {};
    static cuObjClient *only = new cuObjClient(no_callbacks);
    return *only;
}

extern "C" {

bool cuobject_is_connected() {
    return client().isConnected();
}

bool cuobject_register(void *start, size_t bytes) {
    return client().cuMemObjGetDescriptor(start, bytes) == CU_OBJ_SUCCESS;
}

bool cuobject_deregister(void *start) {
    return client().cuMemObjPutDescriptor(start) == CU_OBJ_SUCCESS;
}

// Returns a token for a window of registered memory, or NULL.
char *cuobject_get_token(void *start, size_t bytes, size_t offset, bool is_put) {
    char *token = nullptr;
    cuObjErr_t result = client().cuMemObjGetRDMAToken(start, bytes, offset, is_put ? CUOBJ_PUT : CUOBJ_GET, &token);
    return result == CU_OBJ_SUCCESS ? token : nullptr;
}

bool cuobject_put_token(char *token) {
    return client().cuMemObjPutRDMAToken(token) == CU_OBJ_SUCCESS;
}
}
