/* Finding the driver, its devices, their primary contexts, and the objects those own. */
#include "driver.h"

#include <dlfcn.h>
#include <stdio.h>

static Device devices[MAX_DEVICES];
static int device_count, host_index[MAX_DEVICES];
static __thread Device *stack[32];
static __thread int depth;
static pthread_key_t thread_exit;
Object *objects;

int is_inside(void *address, const char *library) {
    Dl_info caller;
    return dladdr(address, &caller) && strstr(caller.dli_fname, library);
}

API(cuGetProcAddress, const char *name, void **function, int version, uint64_t flags, int *status) {
    static void *self;
    *function = NULL;
    HIDE_FROM_TENSORRT();
    if (!self) self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, name);
    if (status) *status = !*function;
    return OK;
}

static void on_thread_exit(void *unused) {
    if (depth) violation(OK, "a thread ended with a context still pushed");
}

/* Keeps the devices that CUDA_VISIBLE_DEVICES lists, in its order. As in CUDA, an invalid entry ends the list. */
static int count_visible(int installed) {
    char *entry = getenv("CUDA_VISIBLE_DEVICES"), *end;
    int count = 0;
    if (!entry) entry = "0,1,2,3,4,5,6,7";
    while (count < installed) {
        long index = strtol(entry, &end, 10);
        if (end == entry || index < 0 || index >= installed) break;
        host_index[count++] = index;
        if (*end != ',') break;
        entry = end + 1;
    }
    return count;
}

API(cuInit, unsigned flags) {
    ENTER(0);
    if (ledger->initialised) return OK;
    device_count = setting("GPU_SIM_DEVICES", 1);
    if (device_count > MAX_DEVICES) device_count = MAX_DEVICES;
    device_count = count_visible(device_count);
    if (device_count < 1) return NO_DEVICE;
    for (int i = 0; i < device_count; i++) devices[i].ordinal = i;
    pthread_key_create(&thread_exit, on_thread_exit);
    ledger->initialised = 1;
    return OK;
}

API(cuDriverGetVersion, int *version) {
    *version = 0;
    ENTER(0);
    *version = 13000;
    return OK;
}

static const struct { int code; const char *name, *text; } errors[] = {
    {0, "CUDA_SUCCESS", "no error"},
#define ERROR(code, name, text) {code, "CUDA_ERROR_" #name, text}
    ERROR(1, INVALID_VALUE, "invalid argument"),
    ERROR(2, OUT_OF_MEMORY, "out of memory"),
    ERROR(3, NOT_INITIALIZED, "initialization error"),
    ERROR(100, NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(101, INVALID_DEVICE, "invalid device ordinal"),
    ERROR(201, INVALID_CONTEXT, "invalid device context"),
    ERROR(214, ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"),
    ERROR(400, INVALID_HANDLE, "invalid resource handle"),
    ERROR(401, ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    ERROR(600, NOT_READY, "device not ready"),
    ERROR(700, ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(710, ASSERT, "device-side assert triggered"),
    ERROR(716, MISALIGNED_ADDRESS, "misaligned address"),
    ERROR(719, LAUNCH_FAILED, "unspecified launch failure"),
    ERROR(801, NOT_SUPPORTED, "operation not supported"),
    ERROR(900, STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR(901, STREAM_CAPTURE_INVALIDATED, "operation failed due to a previous error during capture"),
    ERROR(905, STREAM_CAPTURE_ISOLATION, "dependency created on uncaptured work in another stream"),
    ERROR(907, CAPTURED_EVENT, "operation not permitted on an event last recorded in a capturing stream"),
    ERROR(908, STREAM_CAPTURE_WRONG_THREAD, "the capture was begun on another thread"),
    ERROR(999, UNKNOWN, "unknown error"),
};

static int error_index(int code) {
    int i = 0;
    while (errors[i].code != code && errors[i].code != 999) i++;
    return i;
}

API(cuGetErrorName, int code, const char **name) { *name = errors[error_index(code)].name; return OK; }
API(cuGetErrorString, int code, const char **text) { *text = errors[error_index(code)].text; return OK; }

#define ENTER_DEVICE(device) \
    ENTER(INIT); \
    if (device < 0 || device >= device_count) return INVALID_DEVICE

int64_t total_bytes(void) { return setting("GPU_SIM_MEMORY_BYTES", 24.0 * (1 << 30)); }

API(cuDeviceGetCount, int *count) { ENTER(INIT); *count = device_count; return OK; }
API(cuDeviceGet, int *device, int ordinal) { ENTER_DEVICE(ordinal); *device = ordinal; return OK; }
API(cuDeviceTotalMem, size_t *bytes, int device) { ENTER_DEVICE(device); *bytes = total_bytes(); return OK; }

API(cuDeviceGetName, char *name, int size, int device) {
    ENTER_DEVICE(device);
    snprintf(name, size, "Simulated GPU");
    return OK;
}

API(cuDeviceGetUuid, unsigned char *octets, int device) {
    ENTER_DEVICE(device);
    for (int i = 0; i < 16; i++) octets[i] = host_index[device] << 4 | i;
    return OK;
}

API(cuDeviceComputeCapability, int *major, int *minor, int device) {
    ENTER_DEVICE(device);
    int tenths = setting("GPU_SIM_CAPABILITY", 8.9) * 10 + 0.5;
    *major = tenths / 10;
    *minor = tenths % 10;
    return OK;
}

API(cuDeviceGetAttribute, int *value, int attribute, int device) {
    enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
    ENTER_DEVICE(device);
    int tenths = setting("GPU_SIM_CAPABILITY", 8.9) * 10 + 0.5;
    *value = attribute == CAPABILITY_MAJOR ? tenths / 10
           : attribute == CAPABILITY_MINOR ? tenths % 10
           : attribute == MULTIPROCESSOR_COUNT ? 64 : 0;
    return OK;
}

API(cuDevicePrimaryCtxRetain, Device **context, int device) {
    ENTER_DEVICE(device);
    *context = &devices[device];
    devices[device].retains++;
    ledger->live[CONTEXT_RETAINS]++;
    return OK;
}

Device *current(void) { return depth ? stack[depth - 1] : NULL; }

static void pop(void) {
    depth--;
    ledger->live[CONTEXT_PUSHES]--;
}

API(cuDevicePrimaryCtxRelease, int device) {
    ENTER_DEVICE(device);
    Device *context = &devices[device];
    if (!context->retains) return violation(INVALID_CONTEXT, "the context is not retained");
    /* pycuda's detach() makes the context current and never pops it. That is not its caller's doing. */
    if (current() == context && is_inside(__builtin_return_address(0), "/pycuda/")) pop();
    ledger->live[CONTEXT_RETAINS]--;
    if (!--context->retains && context->objects)
        violation(OK, "the context was released while it still owned %d objects", context->objects);
    return OK;
}

static int push(Device *context) {
    if (context < devices || context >= devices + device_count || !context->retains)
        return violation(INVALID_CONTEXT, "the context is not retained");
    if (depth == sizeof stack / sizeof *stack)
        return violation(INVALID_VALUE, "contexts are pushed and never popped");
    stack[depth++] = context;
    ledger->live[CONTEXT_PUSHES]++;
    pthread_setspecific(thread_exit, stack);
    return OK;
}

API(cuCtxPushCurrent, Device *context) { ENTER(INIT); return push(context); }
API(cuCtxGetCurrent, Device **context) { ENTER(INIT); *context = current(); return OK; }
API(cuCtxGetDevice, int *device) { ENTER(CONTEXT | RELEASES); *device = current()->ordinal; return OK; }

API(cuCtxPopCurrent, Device **context) {
    ENTER(INIT);
    if (!depth) return violation(INVALID_CONTEXT, "no context is current on this thread");
    if (context) *context = current();
    pop();
    return OK;
}

API(cuCtxSetCurrent, Device *context) {
    ENTER(INIT);
    if (depth) pop();
    return context ? push(context) : OK;
}

void *create(Kind kind, size_t size) {
    Object *object = calloc(1, size);
    *object = (Object){kind, 1, current(), objects};
    objects = object;
    object->device->objects++;
    ledger->live[kind]++;
    return object;
}

void destroy(void *handle) {
    Object *object = handle, **link = &objects;
    while (*link != object) link = &(*link)->next;
    *link = object->next;
    object->live = 0;
    object->device->objects--;
    ledger->live[object->kind]--;
}

int check(const void *handle, Kind kind) {
    const Object *object = objects;
    while (object && object != handle) object = object->next;
    if (!object || object->kind != kind)
        return violation(INVALID_HANDLE, "the handle is unknown or destroyed");
    if (object->device != current())
        return violation(INVALID_CONTEXT, "the handle belongs to device %d, but device %d is current",
                         object->device->ordinal, current()->ordinal);
    return OK;
}
