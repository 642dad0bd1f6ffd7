/* Streams and events. Work is timed when it is queued, and run only when something waits for it. */
#include "driver.h"

#include <errno.h>
#include <time.h>

typedef struct { Object object; unsigned flags; Point point; Graph *capture; } Event;

static Stream *busy; /* streams with work pending, destroyed ones included */
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static void (*run_job)(uint64_t);

static double now_s(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double later(double a, double b) { return a > b ? a : b; }
static Point end_of(Stream *stream) { return (Point){stream, stream->queued, stream->ready_s}; }
static int reached(Point point) { return !point.stream || point.stream->done >= point.count; }

static double duration_s(int timeline, int64_t tokens) {
    static double batch_ms = -1, token_us, copy_ms;
    if (batch_ms < 0) {
        batch_ms = setting("GPU_SIM_BATCH_MS", 0);
        token_us = setting("GPU_SIM_TOKEN_US", 0);
        copy_ms = setting("GPU_SIM_COPY_MS", 0);
    }
    return timeline == COMPUTE ? batch_ms / 1e3 + tokens * token_us / 1e6 : copy_ms / 1e3;
}

/* ---- Queueing ---- */

Work *new_work(int type, const Use *uses, int use_count) {
    Work *work = calloc(1, sizeof *work + use_count * sizeof *uses);
    work->type = type;
    work->use_count = use_count;
    if (use_count) memcpy(work->uses, uses, use_count * sizeof *uses);
    return work;
}

/* How many pieces of work on `other` must have run before `point` is reached. */
static uint64_t required(Point point, Stream *other) {
    if (point.stream == other) return point.count;
    uint64_t most = other->done, count = point.stream->done;
    for (Work *work = point.stream->first; work && count < point.count; work = work->next, count++) {
        uint64_t through = work->type == WAIT ? required(work->after, other) : 0;
        if (through > most) most = through;
    }
    return most;
}

static const Use *conflict(const Work *one, const Work *other) {
    for (const Use *a = one->uses; a < one->uses + one->use_count; a++)
        for (const Use *b = other->uses; b < other->uses + other->use_count; b++)
            if (a->block == b->block && (a->writes || b->writes) &&
                (!a->start || (a->start < b->start + b->size && b->start < a->start + a->size)))
                return a;
    return NULL;
}

static void check_races(Stream *stream, const Work *work) {
    for (Stream *other = busy; other; other = other->next_busy) {
        uint64_t ordered = required(end_of(stream), other), count = other->done;
        for (Work *earlier = other->first; earlier; earlier = earlier->next) {
            const Use *use = ++count > ordered ? conflict(work, earlier) : NULL;
            if (!use) continue;
            violation(OK, "two streams use the same %s with no event between them",
                      use->start ? "memory" : "execution context");
            return;
        }
    }
}

static void schedule(Stream *stream, const Work *work) {
    int timeline = work->type;
    double busy_s = duration_s(timeline, work->batch.tokens);
    Device *device = stream->object.device;
    double start_s = later(now_s(), later(stream->ready_s, device->free_at_s[timeline]));
    stream->ready_s = device->free_at_s[timeline] = start_s + busy_s;
    if (timeline != COMPUTE) return;
    if (ledger->restart_timing) memset(ledger->timing, 0, sizeof ledger->timing);
    ledger->restart_timing = 0;
    __auto_type timing = &ledger->timing[device->ordinal];
    if (!timing->batches++) timing->first_start_s = start_s;
    timing->last_finish_s = stream->ready_s;
    timing->busy_s += busy_s;
    timing->rows += work->batch.rows;
    timing->tokens += work->batch.tokens;
    timing->graph_launches += work->batch.from_graph;
}

int submit(Stream *stream, Work *work) {
    if (stream->capture) return capture_work(stream->capture, work);
    if (work->type == DOWNLOAD) ledger->downloaded_bytes += work->uses[0].size;
    if (work->type == WAIT) {
        stream->ready_s = later(stream->ready_s, work->after.time_s);
    } else {
        check_races(stream, work);
        schedule(stream, work);
    }
    for (int i = 0; i < work->use_count; i++) work->uses[i].block->pending++;
    if (stream->first) stream->last->next = work;
    else stream->first = work, stream->next_busy = busy, busy = stream;
    stream->last = work;
    stream->queued++;
    return OK;
}

/* ---- Running ---- */

static int holds_zeros(const Use *use) { return use->start + use->size <= use->block->base + use->block->zero_bytes; }

/* Zeros are written once, so that a timing run does not spend the host's time on the GPU's work. */
static void write_zeros(const Use *use) {
    if (holds_zeros(use)) return;
    memset(use->start, 0, use->size);
    if (use->start == use->block->base) use->block->zero_bytes = use->size;
}

static void perform(const Work *work) {
    const Use *from = work->uses, *to = work->uses + 1;
    if (work->type == DOWNLOAD && holds_zeros(from)) {
        write_zeros(to);
    } else if (work->type != COMPUTE) {
        if (from->size) memcpy(to->start, from->start, from->size);
        to->block->zero_bytes = 0;
        if (work->type == UPLOAD) from->block->zero_bytes = 0; /* The host has written there. */
    } else if (work->job) {
        run_job(work->job);
        for (int i = 0; i < work->use_count; i++) work->uses[i].block->zero_bytes = 0;
    } else {
        for (const Use *use = work->uses; use < work->uses + work->use_count; use++)
            if (use->writes == OUTPUT) write_zeros(use);
    }
}

static void retire_first(Stream *stream) {
    Work *work = stream->first;
    for (int i = 0; i < work->use_count; i++) work->uses[i].block->pending--;
    stream->first = work->next;
    stream->done++;
    free(work);
    if (stream->first) return;
    Stream **link = &busy;
    while (*link != stream) link = &(*link)->next_busy;
    *link = stream->next_busy;
}

/* Runs what `point` depends on, and no more. A poll may hold the GIL, so it waits for no other thread. */
static int run_to(Point point, int polling) {
    while (!reached(point)) {
        Stream *stream = point.stream;
        Work *work = stream->first;
        if (stream->running) {
            if (polling) return NOT_READY;
            pthread_cond_wait(&progress, &lock);
        } else if (work->type != WAIT) {
            stream->running = 1;
            pthread_mutex_unlock(&lock);
            perform(work);
            pthread_mutex_lock(&lock);
            stream->running = 0;
            retire_first(stream);
            pthread_cond_broadcast(&progress);
        } else if (reached(work->after)) {
            retire_first(stream);
        } else {
            TRY(run_to(work->after, polling));
        }
    }
    return OK;
}

static int wait_for(Point point) {
    run_to(point, 0);
    if (point.time_s > now_s()) {
        struct timespec until = {point.time_s, (point.time_s - (time_t)point.time_s) * 1e9};
        pthread_mutex_unlock(&lock);
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {}
        pthread_mutex_lock(&lock);
    }
    return OK;
}

/* Where there are more cores than contexts, CUDA waits by spinning, unless the event is a blocking one. */
static void count_spin(Point point) {
    if (!reached(point) || point.time_s > now_s()) count_call("spinning_wait");
}

/* With no timing model the first poll says "not yet", so that callers meet both answers. */
static int poll_for(Point point) {
    if (point.time_s > now_s()) return NOT_READY;
    if (reached(point) || duration_s(COMPUTE, 1) || point.stream->polled >= point.count) return run_to(point, 1);
    point.stream->polled = point.count;
    return NOT_READY;
}

API(cuCtxSynchronize, void) {
    ENTER(CONTEXT | BLOCKS);
    int count = 0;
    for (Stream *stream = busy; stream; stream = stream->next_busy) count++;
    Point ends[count + 1];
    count = 0;
    for (Stream *stream = busy; stream; stream = stream->next_busy)
        if (stream->object.device == current()) ends[count++] = end_of(stream);
    while (count--) wait_for(ends[count]);
    return OK;
}

/* ---- Streams ---- */

int check_stream(const Stream *stream) {
    if ((uintptr_t)stream <= 2) return violation(INVALID_HANDLE, "the default stream was used");
    return check(stream, STREAM);
}

API(cuStreamCreate, Stream **stream, unsigned flags) {
    ENTER(CONTEXT);
    *stream = create(STREAM, sizeof **stream);
    return OK;
}

API(cuStreamDestroy, Stream *stream) {
    ENTER(CONTEXT | RELEASES);
    TRY(check_stream(stream));
    if (stream->capture && !ledger->sticky) violation(OK, "the stream is still capturing");
    destroy(stream);
    return ledger->sticky;
}

API(cuStreamSynchronize, Stream *stream) {
    ENTER(CONTEXT);
    TRY(check_stream(stream));
    count_spin(end_of(stream));
    return stream->capture ? spoil_capture(stream->capture, CAPTURE_UNSUPPORTED) : wait_for(end_of(stream));
}

API(cuStreamQuery, Stream *stream) {
    ENTER(CONTEXT);
    TRY(check_stream(stream));
    return stream->capture ? spoil_capture(stream->capture, CAPTURE_UNSUPPORTED) : poll_for(end_of(stream));
}

API(cuStreamWaitEvent, Stream *stream, Event *event, unsigned flags) {
    ENTER(CONTEXT);
    TRY(check_stream(stream));
    TRY(check(event, EVENT));
    if (event->capture && event->capture != stream->capture)
        return violation(CAPTURED_EVENT, "the event was captured; captures across streams are not simulated");
    if (!event->point.stream) return OK;
    if (stream->capture) return spoil_capture(stream->capture, CAPTURE_ISOLATION);
    Work *work = new_work(WAIT, NULL, 0);
    work->after = event->point;
    return submit(stream, work);
}

/* ---- Events ---- */

API(cuEventCreate, Event **event, unsigned flags) {
    ENTER(CONTEXT);
    *event = create(EVENT, sizeof **event);
    (*event)->flags = flags;
    return OK;
}

API(cuEventDestroy, Event *event) {
    ENTER(CONTEXT | RELEASES);
    TRY(check(event, EVENT));
    destroy(event);
    return ledger->sticky;
}

API(cuEventRecord, Event *event, Stream *stream) {
    ENTER(CONTEXT);
    TRY(check(event, EVENT));
    TRY(check_stream(stream));
    event->capture = stream->capture;
    event->point = (Point){stream->capture ? NULL : stream, stream->queued, later(now_s(), stream->ready_s)};
    return OK;
}

static int check_waitable(Event *event) {
    TRY(check(event, EVENT));
    return event->capture ? violation(CAPTURED_EVENT, "the event was last recorded during a capture") : OK;
}

API(cuEventSynchronize, Event *event) {
    enum { BLOCKING_SYNC = 1 };
    ENTER(CONTEXT);
    TRY(check_waitable(event));
    if (!(event->flags & BLOCKING_SYNC)) count_spin(event->point);
    return wait_for(event->point);
}

API(cuEventQuery, Event *event) { ENTER(CONTEXT); TRY(check_waitable(event)); return poll_for(event->point); }

API(cuEventElapsedTime, float *milliseconds, Event *start, Event *end) {
    enum { DISABLE_TIMING = 2 };
    ENTER(CONTEXT);
    TRY(check_waitable(start));
    TRY(check_waitable(end));
    if ((start->flags | end->flags) & DISABLE_TIMING || !start->point.stream || !end->point.stream)
        return violation(INVALID_HANDLE, "both events must be recorded, with timing enabled");
    if (!reached(start->point) || !reached(end->point)) return NOT_READY;
    *milliseconds = (end->point.time_s - start->point.time_s) * 1000;
    return OK;
}

/* ---- Engine executions ---- */

EXPORT void simSetJobRunner(void (*runner)(uint64_t)) { run_job = runner; }

typedef struct { const char *name; char *address; size_t size; int64_t writes; } Tensor;

EXPORT int simExecute(Stream *stream, Block *context, uint64_t job, const Batch *batch, const Tensor *tensors,
                      int count) {
    ENTER_AS("engine_execution", CONTEXT);
    TRY(check_stream(stream));
    TRY(check(context, EXECUTION_CONTEXT));
    Use uses[count + 1];
    uses[0] = (Use){context, NULL, 0, SCRATCH};
    for (int i = 0; i < count; i++) {
        uses[i + 1] = (Use){NULL, tensors[i].address, tensors[i].size, tensors[i].writes};
        TRY(locate(&uses[i + 1], DEVICE_MEMORY, tensors[i].name));
    }
    Work *work = new_work(COMPUTE, uses, count + 1);
    work->job = job;
    work->batch = *batch;
    return submit(stream, work);
}

/* Choosing a profile may copy to the context's own memory, on the given stream. */
EXPORT int simSetProfile(Stream *stream, Block *context) {
    ENTER_AS("set_optimization_profile_async", CONTEXT);
    TRY(check_stream(stream));
    TRY(check(context, EXECUTION_CONTEXT));
    if (context->pending) return violation(ILLEGAL_STATE, "the context still has work in flight");
    Use uses[] = {{context, NULL, 0, 0}, {context, NULL, 0, SCRATCH}};
    return submit(stream, new_work(UPLOAD, uses, 2));
}

/* The wait that TensorRT makes inside an enqueue, for a data-dependent shape or a profiler. */
EXPORT int simSynchronize(Stream *stream, const Tensor *inputs, int count) {
    ENTER_AS("engine_synchronize", CONTEXT);
    TRY(check_stream(stream));
    for (int i = 0; i < count; i++)
        TRY(locate(&(Use){NULL, inputs[i].address, inputs[i].size, 0}, DEVICE_MEMORY, inputs[i].name));
    return stream->capture ? spoil_capture(stream->capture, CAPTURE_UNSUPPORTED) : wait_for(end_of(stream));
}
