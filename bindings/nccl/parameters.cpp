// NCCL's registry of parameters, through which a program reads some NCCL_* variables. Each is read
// from the environment when it is asked for. Only NCCL_DEBUG has an effect on Allfold.
#include <algorithm>
#include <array>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "entry.hpp"
#include "storage.hpp"

struct ncclParamHandle {
  enum class ValueType : std::uint8_t {
    text,
    flag,
    choice,  ///< An `int`: the place of the value among `words`.
    set32,   ///< Bits: bit i stands for `words[i]`.
    set64,
  };

  const char* key;
  ValueType type;
  const char* otherwise;
  std::span<const std::string_view> words{};
  /// If not, it is listed only under NCCL_PARAM_DUMP_ALL.
  bool is_published = true;
};

namespace allfold::nccl {
namespace {

using Parameter = ncclParamHandle;
using ValueType = Parameter::ValueType;

constexpr auto log_levels =
    std::to_array<std::string_view>({"NONE", "VERSION", "WARN", "INFO", "ABORT", "TRACE"});
constexpr auto subsystems = std::to_array<std::string_view>(
    {"INIT", "COLL", "P2P", "SHM", "NET", "GRAPH", "TUNING", "ENV", "ALLOC", "CALL", "PROXY",
     "NVLS", "BOOTSTRAP", "REG", "PROFILE", "RAS", "DESTROY", "ALLOC_HOST"});

constexpr auto registry = std::to_array<Parameter>({
    {"NCCL_DEBUG", ValueType::choice, "NONE", log_levels},
    {"NCCL_DEBUG_FILE", ValueType::text, ""},
    {"NCCL_DEBUG_SUBSYS", ValueType::set64, "INIT,BOOTSTRAP,ENV", subsystems},
    {"NCCL_DEBUG_TIMESTAMP_FORMAT", ValueType::text, "[%F %T] "},
    {"NCCL_DEBUG_TIMESTAMP_LEVELS", ValueType::set32, "WARN", log_levels},
    {"NCCL_SET_THREAD_NAME", ValueType::flag, "FALSE"},
    {"NCCL_NO_CACHE", ValueType::text, "", {}, false},
    {"NCCL_PARAM_DUMP_ALL", ValueType::flag, "FALSE", {}, false},
    {"NCCL_WARN_ENABLE_DEBUG_INFO", ValueType::flag, "FALSE", {}, false},
});

const Parameter& parameter_named(const char* key) {
  const std::string_view wanted = &required("key", key);
  for (const Parameter& parameter : registry) {
    if (parameter.key == wanted) return parameter;
  }
  refuse("key is \"", wanted, "\", which is not a parameter");
}

const Parameter& parameter_at(ncclParamHandle_t handle) {
  for (const Parameter& parameter : registry) {
    if (&parameter == handle) return parameter;
  }
  refuse("parameter is not from ncclParamBind");
}

std::string text_of(const Parameter& parameter) {
  const char* value = std::getenv(parameter.key);
  std::string text = value == nullptr || *value == '\0' ? parameter.otherwise : value;
  if (parameter.type == ValueType::text) return text;
  std::erase(text, ' ');
  for (char& character : text)
    character = static_cast<char>(std::toupper(static_cast<unsigned char>(character)));
  return text;
}

/// For a list such as "INIT,NET", or "^INIT,NET" for all the others.
std::uint64_t bits_of(std::string_view list, std::span<const std::string_view> words) {
  const bool is_inverted = list.starts_with('^');
  const std::string padded = concat(",", list.substr(is_inverted ? 1 : 0), ",");
  const auto has = [&](std::string_view word) {
    return padded.find(concat(",", word, ",")) != std::string::npos;
  };
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < words.size(); ++i) {
    if ((has("ALL") || has(words[i])) != is_inverted) bits |= std::uint64_t{1} << i;
  }
  return bits;
}

template <class Value>
std::string bytes_of(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string bytes_of(const Parameter& parameter) {
  const std::string text = text_of(parameter);
  const auto words = parameter.words;
  switch (parameter.type) {
    case ValueType::text: break;
    case ValueType::flag: return bytes_of(text == "1" || text == "T" || text == "TRUE");
    case ValueType::choice: {
      const auto found = std::ranges::find(words, text);
      return bytes_of(static_cast<int>(found == words.end() ? 0 : found - words.begin()));
    }
    case ValueType::set32: return bytes_of(static_cast<std::uint32_t>(bits_of(text, words)));
    case ValueType::set64: return bytes_of(bits_of(text, words));
  }
  return text + '\0';
}

template <class Integer>
void read_integer(ncclParamHandle_t handle, Integer* value) {
  const Parameter& parameter = parameter_at(handle);
  const bool fits =
      (parameter.type == ValueType::set32 && std::is_same_v<Integer, std::uint32_t>) ||
      (parameter.type == ValueType::set64 && std::is_same_v<Integer, std::uint64_t>);
  if (!fits) refuse(parameter.key, " has another type");
  std::memcpy(&required("value", value), bytes_of(parameter).data(), sizeof(Integer));
}

std::vector<const char*> listed_keys() {
  const bool lists_all = bytes_of(parameter_named("NCCL_PARAM_DUMP_ALL")) == bytes_of(true);
  std::vector<const char*> keys;
  for (const Parameter& parameter : registry) {
    if (lists_all || parameter.is_published) keys.push_back(parameter.key);
  }
  return keys;
}

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

ncclResult_t ncclParamBind(ncclParamHandle_t* parameter, const char* key) {
  return guarded(__func__, [&] {
    required("parameter", parameter) = const_cast<Parameter*>(&parameter_named(key));
  });
}
ALLFOLD_PROFILING_NAME(ncclParamBind);

#define ALLFOLD_INTEGER_GETTER(function, Pointer)                      \
  ncclResult_t function(ncclParamHandle_t parameter, Pointer value) {  \
    return guarded(__func__, [&] { read_integer(parameter, value); }); \
  }                                                                    \
  ALLFOLD_PROFILING_NAME(function)

ALLFOLD_INTEGER_GETTER(ncclParamGetI8, int8_t*);
ALLFOLD_INTEGER_GETTER(ncclParamGetI16, int16_t*);
ALLFOLD_INTEGER_GETTER(ncclParamGetI32, int32_t*);
ALLFOLD_INTEGER_GETTER(ncclParamGetI64, int64_t*);
ALLFOLD_INTEGER_GETTER(ncclParamGetU8, uint8_t*);
ALLFOLD_INTEGER_GETTER(ncclParamGetU16, uint16_t*);
ALLFOLD_INTEGER_GETTER(ncclParamGetU32, uint32_t*);
ALLFOLD_INTEGER_GETTER(ncclParamGetU64, uint64_t*);

ncclResult_t ncclParamGetStr(ncclParamHandle_t parameter, const char** value) {
  return guarded(__func__, [&] {
    const Parameter& found = parameter_at(parameter);
    if (found.type != ValueType::text) refuse(found.key, " has another type");
    required("value", value) =
        (per_thread<ThreadStrings>().parameter_by_handle = text_of(found)).c_str();
  });
}
ALLFOLD_PROFILING_NAME(ncclParamGetStr);

ncclResult_t ncclParamGet(ncclParamHandle_t parameter, void* value, int room, int* bytes) {
  return guarded(__func__, [&] {
    required("bytes", bytes) = 0;
    const std::string raw = bytes_of(parameter_at(parameter));
    if (room < std::ssize(raw))
      refuse("room is ", room, ", but the value has ", raw.size(), " bytes");
    raw.copy(&required("value", static_cast<char*>(value)), raw.size());
    *bytes = static_cast<int>(raw.size());
  });
}
ALLFOLD_PROFILING_NAME(ncclParamGet);

ncclResult_t ncclParamGetParameter(const char* key, const char** value, int* length) {
  return guarded(__func__, [&] {
    required("value", value) = nullptr;
    required("length", length) = 0;
    const std::string& text = per_thread<ThreadStrings>().parameter_by_key =
        text_of(parameter_named(key));
    *value = text.c_str();
    *length = static_cast<int>(text.size());
  });
}
ALLFOLD_PROFILING_NAME(ncclParamGetParameter);

ncclResult_t ncclParamGetAllParameterKeys(const char*** keys, int* count) {
  return guarded(__func__, [&] {
    std::vector<const char*>& kept = per_thread<ThreadStrings>().parameter_keys = listed_keys();
    required("keys", keys) = kept.data();
    required("count", count) = static_cast<int>(kept.size());
  });
}
ALLFOLD_PROFILING_NAME(ncclParamGetAllParameterKeys);

void ncclParamDumpAll() {
  guarded(__func__, [] {
    for (const char* key : listed_keys())
      std::printf("%s=%s\n", key, text_of(parameter_named(key)).c_str());
  });
}
ALLFOLD_PROFILING_NAME(ncclParamDumpAll);
