// A PluggableDevice of type GPU whose memory is the host's. Its streams are synchronous.

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

typedef const SP_Device* Device;
typedef SP_DeviceMemoryBase Memory;

enum Direction { TO_HOST, TO_DEVICE, BETWEEN_DEVICES };
static const int ALIGNMENT = 256;

// Tests read these through ctypes.
long stand_in_copies[3], stand_in_bytes[3];

void give_gpu_kernels_cpu_bodies(void);

static void copy(enum Direction direction, void* target, const void* source, uint64_t size) {
  __sync_fetch_and_add(&stand_in_copies[direction], 1);
  __sync_fetch_and_add(&stand_in_bytes[direction], size);
  memmove(target, source, size);
}

static void* allocate_on_host(Device device, uint64_t size) {
  return aligned_alloc(ALIGNMENT, (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
}

static void free_on_host(Device device, void* memory) { free(memory); }

static void allocate(Device device, uint64_t size, int64_t space, Memory* memory) {
  memory->struct_size = SP_DEVICE_MEMORY_BASE_STRUCT_SIZE;
  memory->opaque = allocate_on_host(device, size);
  memory->size = size;
}

static void deallocate(Device device, Memory* memory) { free(memory->opaque); }

static TF_Bool has_no_statistics(Device device, SP_AllocatorStats* statistics) { return false; }

static TF_Bool memory_usage(Device device, int64_t* available, int64_t* total) {
  *available = *total = 2LL << 30;
  return true;
}

static void create_stream(Device device, SP_Stream* stream, TF_Status* status) {
  *stream = malloc(1);
}

static void create_stream_with_options(Device device, const SP_StreamOptions* options,
                                       SP_Stream* stream, TF_Status* status) {
  create_stream(device, stream, status);
}

static void create_event(Device device, SP_Event* event, TF_Status* status) { *event = malloc(1); }

static void destroy(Device device, void* stream_or_event) { free(stream_or_event); }

static SE_EventStatus event_status(Device device, SP_Event event) { return SE_EVENT_COMPLETE; }

static void to_host_now(Device device, void* target, const Memory* source, uint64_t size,
                        TF_Status* status) {
  copy(TO_HOST, target, source->opaque, size);
}

static void to_device_now(Device device, Memory* target, const void* source, uint64_t size,
                          TF_Status* status) {
  copy(TO_DEVICE, target->opaque, source, size);
}

static void between_now(Device device, Memory* target, const Memory* source, uint64_t size,
                        TF_Status* status) {
  copy(BETWEEN_DEVICES, target->opaque, source->opaque, size);
}

static void to_host(Device device, SP_Stream stream, void* target, const Memory* source,
                    uint64_t size, TF_Status* status) {
  to_host_now(device, target, source, size, status);
}

static void to_device(Device device, SP_Stream stream, Memory* target, const void* source,
                      uint64_t size, TF_Status* status) {
  to_device_now(device, target, source, size, status);
}

static void between(Device device, SP_Stream stream, Memory* target, const Memory* source,
                    uint64_t size, TF_Status* status) {
  between_now(device, target, source, size, status);
}

static void fill_bytes(Device device, SP_Stream stream, Memory* memory, uint8_t value,
                       uint64_t size, TF_Status* status) {
  memset(memory->opaque, value, size);
}

static void fill_zeros(Device device, SP_Stream stream, Memory* memory, uint64_t size,
                       TF_Status* status) {
  fill_bytes(device, stream, memory, 0, size, status);
}

static void fill_words(Device device, SP_Stream stream, Memory* memory, uint32_t value,
                       uint64_t size, TF_Status* status) {
  for (uint64_t i = 0; i < size / sizeof value; i++) ((uint32_t*)memory->opaque)[i] = value;
}

static TF_Bool call_back(Device device, SP_Stream stream, SE_StatusCallbackFn callback,
                         void* argument) {
  TF_Status* status = TF_NewStatus();
  callback(argument, status);
  TF_DeleteStatus(status);
  return true;
}

// All work is done by the time that it is queued, so there is never anything to wait for.
static void do_nothing() {}
#define NOTHING ((void*)do_nothing)

static void create_executor(const SP_Platform* platform, SE_CreateStreamExecutorParams* params,
                            TF_Status* status) {
  *params->stream_executor = (SP_StreamExecutor){
      .struct_size = SP_STREAMEXECUTOR_STRUCT_SIZE,
      .allocate = allocate,
      .deallocate = deallocate,
      .host_memory_allocate = allocate_on_host,
      .host_memory_deallocate = free_on_host,
      .get_allocator_stats = has_no_statistics,
      .device_memory_usage = memory_usage,
      .create_stream = create_stream,
      .create_stream_with_options = create_stream_with_options,
      .destroy_stream = (void*)destroy,
      .create_stream_dependency = NOTHING,
      .get_stream_status = NOTHING,
      .create_event = create_event,
      .destroy_event = (void*)destroy,
      .get_event_status = event_status,
      .record_event = NOTHING,
      .wait_for_event = NOTHING,
      .create_timer = NOTHING,
      .destroy_timer = NOTHING,
      .start_timer = NOTHING,
      .stop_timer = NOTHING,
      .memcpy_dtoh = to_host,
      .memcpy_htod = to_device,
      .memcpy_dtod = between,
      .sync_memcpy_dtoh = to_host_now,
      .sync_memcpy_htod = to_device_now,
      .sync_memcpy_dtod = between_now,
      .block_host_for_event = NOTHING,
      .block_host_until_done = NOTHING,
      .synchronize_all_activity = NOTHING,
      .mem_zero = fill_zeros,
      .memset = fill_bytes,
      .memset32 = fill_words,
      .host_callback = call_back,
  };
}

// There are two GPUs, unless CUDA_VISIBLE_DEVICES lists another number.
static void count_devices(const SP_Platform* platform, int* count, TF_Status* status) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible ? *visible && *visible != '-' : 2;
  for (; visible && *visible; visible++) *count += *visible == ',';
}

static void create_device(const SP_Platform* platform, SE_CreateDeviceParams* params,
                          TF_Status* status) {
  params->device->struct_size = SP_DEVICE_STRUCT_SIZE;
  params->device->ordinal = params->ordinal;
  params->device->hardware_name = "stand-in";
}

static void create_device_functions(const SP_Platform* platform, SE_CreateDeviceFnsParams* params,
                                    TF_Status* status) {
  params->device_fns->struct_size = SP_DEVICE_FNS_STRUCT_SIZE;
}

static uint64_t nanoseconds(SP_Timer timer) { return 0; }

static void create_timer_functions(const SP_Platform* platform, SP_TimerFns* functions,
                                   TF_Status* status) {
  functions->nanoseconds = nanoseconds;
}

void SE_InitPlugin(SE_PlatformRegistrationParams* params, TF_Status* status) {
  give_gpu_kernels_cpu_bodies();
  *params->platform = (SP_Platform){
      .struct_size = SP_PLATFORM_STRUCT_SIZE,
      .name = "STANDIN",
      .type = "GPU",
      .use_bfc_allocator = true,
      .force_memory_growth = true,
  };
  *params->platform_fns = (SP_PlatformFns){
      .struct_size = SP_PLATFORM_FNS_STRUCT_SIZE,
      .get_device_count = count_devices,
      .create_device = create_device,
      .destroy_device = NOTHING,
      .create_device_fns = create_device_functions,
      .destroy_device_fns = NOTHING,
      .create_stream_executor = create_executor,
      .destroy_stream_executor = NOTHING,
      .create_timer_fns = create_timer_functions,
      .destroy_timer_fns = NOTHING,
  };
  params->destroy_platform = NOTHING;
  params->destroy_platform_fns = NOTHING;
}
