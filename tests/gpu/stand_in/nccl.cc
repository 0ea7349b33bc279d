// The functions of NCCL and of CUDA's runtime that TensorFlow's NCCL path calls, over host memory.
//
// Each rank leaves its part of a collective in a file, and waits for the others'. As in NCCL, calls
// pair up by their order alone, and making a communicator waits for every rank and cannot be
// aborted. Where NCCL would hang or corrupt memory on calls that do not match, this fails.

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

namespace {

enum Result { SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum Type { INT32 = 2, INT64 = 4, FLOAT16 = 6, FLOAT32 = 7, FLOAT64 = 8 };
constexpr int SUM = 0;

struct UniqueId {
  char text[128];
};

struct Communicator {
  std::string prefix;
  int size, rank;
  long calls = 0;
  std::atomic<bool> is_aborted{false};

  std::string Path(long call, int sender) const {
    return prefix + "-" + std::to_string(call) + "-" + std::to_string(sender);
  }

  void Post(const std::string& message) {
    std::string path = Path(calls, rank);
    std::ofstream(path + ".part", std::ios::binary) << message;
    rename((path + ".part").c_str(), path.c_str());
  }

  // Returns every rank's message of this call, or none if the communicator is aborted first.
  std::vector<std::string> Collect() {
    std::vector<std::string> messages;
    for (int sender = 0; sender < size; sender++) {
      while (access(Path(calls, sender).c_str(), F_OK) != 0) {
        if (is_aborted) return {};
        usleep(100);
      }
      std::ifstream file(Path(calls, sender), std::ios::binary);
      messages.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
    unlink(Path(calls++ - 1, rank).c_str());  // All have posted this call, so they have read that.
    return messages;
  }
};

thread_local std::vector<Communicator*> starting;

size_t BytesOf(int type) {
  return type == FLOAT16 ? 2 : type == INT32 || type == FLOAT32 ? 4 : 8;
}

// Fills `parts` with each rank's elements.
int Exchange(Communicator* communicator, const char* name, const void* data, size_t count, int type,
             std::vector<std::string>& parts) {
  bool is_known = type == INT32 || type == INT64 || (type >= FLOAT16 && type <= FLOAT64);
  if (!data || !is_known) return INVALID_ARGUMENT;
  std::string header = name + (" " + std::to_string(count) + " " + std::to_string(type) + "\n");
  communicator->Post(header + std::string(static_cast<const char*>(data), count * BytesOf(type)));
  parts = communicator->Collect();
  for (std::string& part : parts) {
    if (part.rfind(header, 0) != 0) return INVALID_USAGE;
    part.erase(0, header.size());
  }
  return parts.empty() ? REMOTE_ERROR : SUCCESS;
}

template <typename Number>
void Add(const std::vector<std::string>& parts, size_t start, size_t count, void* result) {
  for (size_t i = 0; i < count; i++) {
    Number total = 0;
    for (const auto& part : parts) total += reinterpret_cast<const Number*>(part.data())[start + i];
    static_cast<Number*>(result)[i] = total;
  }
}

// Sums `total` elements, and keeps `count` of them from `start` on.
int Reduce(Communicator* communicator, const char* name, const void* data, size_t total, int type,
           int operation, size_t start, size_t count, void* result) {
  if (operation != SUM) return INVALID_ARGUMENT;
  std::vector<std::string> parts;
  if (int error = Exchange(communicator, name, data, total, type, parts)) return error;
  auto add = type == FLOAT16   ? Add<_Float16>
             : type == FLOAT32 ? Add<float>
             : type == FLOAT64 ? Add<double>
             : type == INT32   ? Add<int32_t>
                               : Add<int64_t>;
  add(parts, start, count, result);
  return SUCCESS;
}

}  // namespace

extern "C" {

// Tests read these through ctypes. A communicator counts once for each of its ranks here.
std::atomic<long> stand_in_communicators, stand_in_collectives;

int cudaGetDevice(int* device) { return *device = 0; }

int cudaSetDevice(int device) { return 0; }

const char* ncclGetErrorString(int result) {
  return result == INVALID_USAGE ? "the ranks' calls do not match" : "stand-in NCCL error";
}

const char* ncclGetLastError(Communicator* communicator) { return ""; }

int ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->text, sizeof id->text, "%08x%08x", random(), random());
  return SUCCESS;
}

int ncclGroupStart() { return SUCCESS; }

int ncclCommInitRank(Communicator** result, int size, UniqueId id, int rank) {
  const char* folder = getenv("TFDIST_TEST_REFERENCES");
  if (!folder) return INVALID_USAGE;
  if (getenv("STAND_IN_DIES_IN_NCCL_START")) _exit(9);
  stand_in_communicators++;
  *result = new Communicator{folder + ("/nccl-" + std::string(id.text)), size, rank};
  starting.push_back(*result);
  (*result)->Post("start");
  return SUCCESS;
}

int ncclGroupEnd() {
  for (Communicator* communicator : starting) communicator->Collect();
  starting.clear();
  return SUCCESS;
}

int ncclCommAbort(Communicator* communicator) {
  communicator->is_aborted = true;
  return SUCCESS;
}

int ncclCommDestroy(Communicator* communicator) { return ncclCommAbort(communicator); }

int ncclAllReduce(const void* data, void* result, size_t count, int type, int operation,
                  Communicator* communicator, void* stream) {
  stand_in_collectives++;
  return Reduce(communicator, "all-reduce", data, count, type, operation, 0, count, result);
}

int ncclReduceScatter(const void* data, void* result, size_t count, int type, int operation,
                      Communicator* communicator, void* stream) {
  stand_in_collectives++;
  size_t total = count * communicator->size, start = count * communicator->rank;
  return Reduce(communicator, "reduce-scatter", data, total, type, operation, start, count, result);
}

int ncclAllGather(const void* data, void* result, size_t count, int type,
                  Communicator* communicator, void* stream) {
  stand_in_collectives++;
  std::vector<std::string> parts;
  if (int error = Exchange(communicator, "all-gather", data, count, type, parts)) return error;
  for (size_t rank = 0; rank < parts.size(); rank++) {
    parts[rank].copy(static_cast<char*>(result) + rank * parts[rank].size(), parts[rank].size());
  }
  return SUCCESS;
}

}  // extern "C"
