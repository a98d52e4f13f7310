// Runs an ExecuTorch program's forward method, and leaves its dump and outputs in the current folder.
//
//   capture MODEL.pte [WEIGHTS.ptd...] [INPUT.bin...]
//
// With input files it makes one run of fixed shapes. Without, it makes the runs that runs.txt lists. It also does so if
// the input files are those of the list's last run, so that a script for one run works unchanged with a list.
// docs/capturing.md says how to build it, and describes runs.txt and results.txt.
//
// Exit status: 0 if all runs ended well, 1 if the runtime failed, 2 for a wrong argument or file.

#include <executorch/devtools/etdump/etdump_flatcc.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace {

using executorch::aten::SizesType;
using executorch::etdump::ETDumpGen;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using executorch::runtime::Error;
using executorch::runtime::EValue;
using executorch::runtime::MethodMeta;
using executorch::runtime::Tag;
using executorch::runtime::TensorInfo;

constexpr int kRuntimeFailed = 1;
constexpr int kBadRequest = 2;
constexpr size_t kDefaultBufferMegabytes = 64;

// Every line is flushed, since the runtime may abort at any time.
std::ofstream results;

[[noreturn]] void fail(int status, const std::string& reason) {
  std::cerr << "capture: " << reason << std::endl;
  results << "error " << reason << std::endl;
  std::exit(status);
}

[[noreturn]] void fail_in_runtime(const std::string& step, Error error) {
  std::ostringstream reason;
  reason << step << " failed with error 0x" << std::hex << static_cast<unsigned>(error);
  fail(kRuntimeFailed, reason.str());
}

// The runtime's errors are bare numbers. Its log says what went wrong, so that goes into results.txt too.
void log_message(
    et_timestamp_t, et_pal_log_level_t level, const char* file, const char*, size_t line, const char* text, size_t) {
  const std::string message = "[" + std::string(file) + ":" + std::to_string(line) + "] " + text;
  std::cerr << message << std::endl;
  if (level == kError || level == kFatal) results << "log " << message << std::endl;
}

// What to run

struct Input {
  std::string kind;  // tensor, int, float, bool or none
  std::string text;  // its value, or a tensor's file
  std::optional<std::vector<SizesType>> sizes;  // of a tensor, if not the program's own
};

using Run = std::vector<Input>;

struct Request {
  std::string id;
  std::vector<std::string> data_files;
  std::vector<Run> runs;
};

Input parse_input(const std::string& kind, const std::string& rest) {
  if (kind != "tensor") return {kind, rest, std::nullopt};
  Input input{kind, "", std::nullopt};
  std::istringstream words(rest);
  words >> input.text;
  for (SizesType size; words >> size;) {
    if (size < 0) fail(kBadRequest, "runs.txt gives " + input.text + " a negative size");
    if (!input.sizes) input.sizes.emplace();
    input.sizes->push_back(size);
  }
  if (!words.eof()) fail(kBadRequest, "runs.txt gives " + input.text + " a size that is not a number");
  return input;
}

Request read_list(std::istream& file) {
  Request request;
  for (std::string line; std::getline(file, line);) {
    if (!line.empty() && line.back() == '\r') line.pop_back();
    std::istringstream words(line);
    std::string kind, rest;
    if (!(words >> kind)) continue;
    std::getline(words >> std::ws, rest);
    if (kind == "id") {
      request.id = rest;
    } else if (kind == "data") {
      request.data_files.push_back(rest);
    } else if (kind == "run") {
      request.runs.emplace_back();
    } else if (request.runs.empty()) {
      fail(kBadRequest, "runs.txt has '" + line + "' before the first line 'run'");
    } else {
      request.runs.back().push_back(parse_input(kind, rest));
    }
  }
  if (request.runs.empty()) fail(kBadRequest, "runs.txt has no line 'run'");
  return request;
}

std::vector<std::string> tensor_files(const Run& run) {
  std::vector<std::string> files;
  for (const Input& input : run) {
    if (input.kind == "tensor") files.push_back(input.text);
  }
  return files;
}

Request read_request(const std::vector<std::string>& arguments) {
  Request named{"", {}, {Run()}};
  for (const std::string& argument : arguments) {
    const bool is_data = argument.size() > 4 && argument.substr(argument.size() - 4) == ".ptd";
    if (is_data) {
      named.data_files.push_back(argument);
    } else {
      named.runs[0].push_back({"tensor", argument, std::nullopt});
    }
  }
  std::ifstream file("runs.txt");
  if (!file) return named;
  Request listed = read_list(file);
  if (!named.runs[0].empty() && tensor_files(named.runs[0]) != tensor_files(listed.runs.back())) return named;
  if (!named.data_files.empty()) listed.data_files = named.data_files;
  return listed;
}

// Values in memory

// An EValue only points to a tensor. This owns them.
class Tensors {
 public:
  EValue make(const TensorInfo& info, const std::vector<SizesType>& sizes) {
    size_t bytes = executorch::runtime::elementSize(info.scalar_type());
    for (SizesType size : sizes) bytes *= size;
    // XNNPACK may read a few bytes past the end of a tensor.
    void* data = memory_.emplace_back(bytes + 128).data();
    const auto order = info.dim_order();
    tensors_.push_back(
        executorch::extension::make_tensor_ptr(sizes, data, {order.begin(), order.end()}, {}, info.scalar_type()));
    return *tensors_.back();
  }

 private:
  std::deque<std::vector<uint8_t>> memory_;
  std::vector<TensorPtr> tensors_;
};

std::vector<SizesType> sizes_of(const TensorInfo& info) { return {info.sizes().begin(), info.sizes().end()}; }

EValue load_tensor(const Input& input, const TensorInfo& info, Tensors& tensors) {
  const std::vector<SizesType> sizes = input.sizes.value_or(sizes_of(info));
  if (sizes.size() != info.sizes().size()) {
    fail(kBadRequest, input.text + " needs " + std::to_string(info.sizes().size()) + " sizes in runs.txt");
  }
  EValue value = tensors.make(info, sizes);
  const auto& tensor = value.toTensor();
  std::ifstream file(input.text, std::ios::binary | std::ios::ate);
  if (!file) fail(kBadRequest, "cannot read " + input.text);
  const size_t bytes = file.tellg();
  if (bytes != tensor.nbytes()) {
    const std::string needed = std::to_string(tensor.nbytes());
    fail(kBadRequest, input.text + " has " + std::to_string(bytes) + " bytes, and its shape needs " + needed);
  }
  if (!file.seekg(0).read(tensor.mutable_data_ptr<char>(), bytes)) fail(kBadRequest, "cannot read " + input.text);
  return value;
}

EValue load_other(const Input& input) {
  if (input.kind == "none") return EValue();
  const char* text = input.text.c_str();
  char* end = nullptr;
  EValue value;
  if (input.kind == "int") value = static_cast<int64_t>(std::strtoll(text, &end, 10));
  if (input.kind == "bool") value = std::strtol(text, &end, 10) != 0;
  if (input.kind == "float") value = std::strtod(text, &end);
  if (end == nullptr || end == text || *end != '\0') {
    fail(kBadRequest, "runs.txt has '" + input.kind + " " + input.text + "', which is not an input");
  }
  return value;
}

std::vector<EValue> load_inputs(const Run& run, const MethodMeta& method, Tensors& tensors) {
  if (run.size() != method.num_inputs()) {
    const std::string needed = std::to_string(method.num_inputs());
    fail(kBadRequest, "the program takes " + needed + " inputs, and was given " + std::to_string(run.size()));
  }
  std::vector<EValue> inputs;
  for (size_t index = 0; index < run.size(); ++index) {
    if (run[index].kind != "tensor") {
      inputs.push_back(load_other(run[index]));
      continue;
    }
    const auto info = method.input_tensor_meta(index);
    if (!info.ok()) fail(kBadRequest, "input " + std::to_string(index) + " of the program is not a tensor");
    inputs.push_back(load_tensor(run[index], *info, tensors));
  }
  return inputs;
}

// A program that was lowered with alloc_graph_output=False has no memory of its own for them.
void provide_outputs(Module& module, const MethodMeta& method, Tensors& tensors) {
  for (size_t index = 0; index < method.num_outputs(); ++index) {
    if (method.output_tag(index).get() != Tag::Tensor) continue;
    const TensorInfo info = method.output_tensor_meta(index).get();
    if (info.is_memory_planned()) continue;
    const Error error = module.set_output(tensors.make(info, sizes_of(info)), index);
    if (error != Error::Ok) fail_in_runtime("setting an output", error);
  }
}

// What it leaves

void save(const std::string& path, const void* data, size_t size) {
  std::ofstream file(path, std::ios::binary);
  if (!file.write(static_cast<const char*>(data), size).flush()) fail(kBadRequest, "cannot write " + path);
}

void save_dump(ETDumpGen& tracer, const std::vector<uint8_t>& buffer) {
  const auto dump = tracer.get_etdump_data();
  save("model.etdp", dump.buf, dump.size);
  if (!buffer.empty()) save("debug.bin", buffer.data(), buffer.size());
}

void save_output(size_t index, const EValue& output) {
  std::ostringstream line;
  if (output.isTensor()) {
    const auto& tensor = output.toTensor();
    save("output" + std::to_string(index) + ".bin", tensor.const_data_ptr(), tensor.nbytes());
    line << "tensor";
    for (SizesType size : tensor.sizes()) line << " " << size;
  } else if (output.isInt()) {
    line << "int " << output.toInt();
  } else if (output.isDouble()) {
    line << "float " << std::setprecision(17) << output.toDouble();
  } else if (output.isBool()) {
    line << "bool " << output.toBool();
  } else {
    line << "none";
  }
  results << "output " << index << " " << line.str() << std::endl;
}

// It must hold every tensor of every run, or the runtime aborts.
size_t debug_buffer_bytes() {
  if (std::getenv("TIMINGS_ONLY")) return 0;
  const char* setting = std::getenv("BUFFER_MB");
  if (!setting) return kDefaultBufferMegabytes << 20;
  const long megabytes = std::atol(setting);
  if (megabytes <= 0) fail(kBadRequest, "BUFFER_MB must be a positive number");
  return static_cast<size_t>(megabytes) << 20;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) fail(kBadRequest, "usage: capture MODEL.pte [WEIGHTS.ptd...] [INPUT.bin...]");
  results.open("results.txt");
  const Request request = read_request({argv + 2, argv + argc});
  if (!request.id.empty()) results << "id " << request.id << std::endl;
  executorch::runtime::runtime_init();
  executorch::runtime::register_pal(executorch::runtime::PalImpl::create(log_message, __FILE__));

  std::vector<uint8_t> buffer(debug_buffer_bytes());
  auto owned_tracer = std::make_unique<ETDumpGen>();
  ETDumpGen& tracer = *owned_tracer;
  if (!buffer.empty()) {
    const auto outcome = tracer.set_debug_buffer({buffer.data(), buffer.size()});
    if (!outcome.ok()) fail_in_runtime("setting the debug buffer", outcome.error());
    tracer.set_event_tracer_debug_level(executorch::runtime::EventTracerDebugLogLevel::kIntermediateOutputs);
  }

  Module module(argv[1], request.data_files, Module::LoadMode::File, std::move(owned_tracer));
  if (const Error error = module.load(); error != Error::Ok) fail_in_runtime("loading the program", error);
  if (const Error error = module.load_forward(); error != Error::Ok) {
    save_dump(tracer, buffer);
    fail_in_runtime("loading forward", error);
  }
  const MethodMeta method = module.method_meta("forward").get();
  Tensors output_tensors;
  provide_outputs(module, method, output_tensors);

  for (const Run& run : request.runs) {
    Tensors input_tensors;
    const std::vector<EValue> inputs = load_inputs(run, method, input_tensors);
    const auto start = std::chrono::steady_clock::now();
    const auto outputs = module.forward(inputs);
    const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start;
    if (!outputs.ok()) {
      save_dump(tracer, buffer);  // it shows how far the run came
      fail_in_runtime("forward", outputs.error());
    }
    if (&run != &request.runs.back()) continue;
    for (size_t index = 0; index < outputs->size(); ++index) save_output(index, outputs->at(index));
    results << "nanoseconds " << elapsed.count() << std::endl;
  }
  save_dump(tracer, buffer);
  results << "runs " << request.runs.size() << std::endl;
  return 0;
}
