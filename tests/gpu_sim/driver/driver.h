/* What the parts of the simulated CUDA driver share. It needs no CUDA header.
 *
 * One lock guards everything. It is never held while sleeping or calling into Python, because pycuda
 * calls the driver with the GIL held. Handles are never reused, so a stale one is always recognised. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, INVALID_HANDLE = 400, ILLEGAL_STATE = 401, NOT_READY = 600, NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_ISOLATION = 905, CAPTURED_EVENT = 907,
    CAPTURE_WRONG_THREAD = 908,
};

/* ---- ledger.c: what a test can see and change. It is a shared file, mirrored by control.py. ---- */

enum { MAX_DEVICES = 8, MAX_CALLS = 96, MAX_FAULTS = 32, MAX_VIOLATIONS = 64 };
typedef enum {
    DEVICE_MEMORY, PINNED_MEMORY, ENGINE, EXECUTION_CONTEXT, STREAM, EVENT, GRAPH, GRAPH_EXEC,
    CONTEXT_RETAINS, CONTEXT_PUSHES, DEVICE_BYTES, LIVE_KINDS
} Kind;

typedef struct {
    int64_t initialised, sticky, violation_count, restart_timing, downloaded_bytes;
    int64_t live[LIVE_KINDS];
    struct {
        double busy_s, first_start_s, last_finish_s;
        int64_t batches, rows, tokens, graph_launches;
    } timing[MAX_DEVICES];
    struct { char name[48]; int64_t count; } calls[MAX_CALLS];
    struct { char name[48]; int64_t skip, code, times; } faults[MAX_FAULTS];
    char violations[MAX_VIOLATIONS][256];
} Ledger;

extern Ledger *ledger;
extern pthread_mutex_t lock;

enum {
    INIT = 1,     /* cuInit has succeeded */
    CONTEXT = 2,  /* a context is current, and no sticky error has killed it */
    RELEASES = 4, /* goes ahead after a sticky error, so that teardown can still be counted */
    BLOCKS = 8,   /* not allowed during a stream capture */
};
int enter(const char *name, int needs, int *locked);
void leave(int *locked);
void count_call(const char *name);
int violation(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));
int unsupported(const char *name);
int is_inside(void *address, const char *library);
double setting(const char *name, double fallback);

#define EXPORT __attribute__((visibility("default")))
/* pycuda links to versioned names; cuda-bindings asks for plain ones. */
#define API(name, ...) \
    EXPORT int name##_v2(__VA_ARGS__) __attribute__((alias(#name))); \
    EXPORT int name(__VA_ARGS__)
#define TRY(call) do { int code_ = (call); if (code_) return code_; } while (0)
/* Takes the lock until the function returns, counts the call, and applies injected faults. */
#define ENTER_AS(name, needs) \
    __attribute__((cleanup(leave))) int locked_ = 0; \
    TRY(enter(name, needs, &locked_))
#define ENTER(needs) HIDE_FROM_TENSORRT(); ENTER_AS(__func__, needs)
/* TensorRT's own library must see no GPU: it would try to load real kernels. */
#define HIDE_FROM_TENSORRT() do { \
    static void *allowed; /* the last caller, since looking one up is slow */ \
    void *caller = __builtin_return_address(0); \
    if (caller != allowed && is_inside(caller, "/libtensorrt")) return NO_DEVICE; \
    allowed = caller; \
} while (0)

/* ---- devices.c ---- */

enum { UPLOAD, DOWNLOAD, COMPUTE, TIMELINES, WAIT = TIMELINES };

/* A device and its primary context are one object. */
typedef struct { int ordinal, retains, objects; int64_t used_bytes; double free_at_s[TIMELINES]; } Device;
typedef struct Object { Kind kind; int live; Device *device; struct Object *next; } Object;

Device *current(void);
int64_t total_bytes(void);
extern Object *objects; /* the live ones */
void *create(Kind kind, size_t size);
void destroy(void *object);
int check(const void *handle, Kind kind);

/* ---- memory.c ---- */

/* An engine or execution context is a Block with no address: it only takes up room. */
typedef struct {
    Object object;
    char *base;
    size_t size;
    size_t zero_bytes; /* how many leading bytes a skipped computation has left as zeros */
    int portable, pending;
} Block;
enum { OUTPUT = 1, SCRATCH = 2 }; /* Ways to write. Scratch memory is only checked for races. */
typedef struct { Block *block; char *start; size_t size; int writes; } Use;

int locate(Use *use, Kind kind, const char *what);

/* ---- streams.c and graphs.c ---- */

typedef struct Stream Stream;
/* A place in a stream: reached once its first `count` pieces of work have run. */
typedef struct { Stream *stream; uint64_t count; double time_s; } Point;

typedef struct { int64_t rows, tokens, from_graph; } Batch;

typedef struct Work {
    struct Work *next;
    int type;     /* a timeline, or WAIT */
    Point after;  /* WAIT */
    uint64_t job; /* COMPUTE: what to ask Python for; 0 zero-fills the outputs */
    Batch batch;  /* COMPUTE */
    int use_count;
    Use uses[];   /* a copy has two: from, to */
} Work;

typedef struct { Object object; Work *first, *last; int mode, invalid; pthread_t thread; } Graph;

struct Stream {
    Object object;
    Work *first, *last;
    uint64_t queued, done, polled;
    double ready_s;
    int running;
    Graph *capture;
    Stream *next_busy;
};

Work *new_work(int type, const Use *uses, int use_count);
int check_stream(const Stream *stream);
int submit(Stream *stream, Work *work);
int capture_work(Graph *graph, Work *work);
int spoil_capture(Graph *graph, int code);
int check_not_capturing(void);
