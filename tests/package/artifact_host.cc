// Runs an artifact once, on the runtime library alone: `artifact_host MODEL.dfa FOLDER
// INPUT.npy...`
//
// The inputs are in the order of the ports, with their types, in C order. Each result is written to
// FOLDER/NUMBER.npy.
#include <detfuse/detfuse.hpp>
#include <fstream>
#include <iostream>

namespace {

std::streamsize BytesOf(const detfuse::TensorView& tensor) {
  return tensor.size() * tensor.dtype().bits / 8;
}

detfuse::HostTensor Load(const std::string& path, const detfuse_port& port) {
  std::ifstream file(path, std::ios::binary);
  std::string header;
  std::getline(file.ignore(10), header);
  std::vector<int64_t> shape(port.rank);
  char* next = &header.at(header.find('('));
  for (int64_t& extent : shape) extent = std::strtoll(next + 1, &next, 10);
  const detfuse::HostTensor tensor(port.dtype, shape);
  if (header.find("False") == std::string::npos ||
      !file.read(static_cast<char*>(tensor.data()), BytesOf(tensor)) || file.peek() != EOF)
    throw std::runtime_error(path + " is not a " + port.type + " in C order");
  return tensor;
}

void Save(const std::string& path, const detfuse::TensorView& tensor) {
  std::string header = std::string("{'descr': '<") + "iuf?V?b"[tensor.dtype().code] +
                       std::to_string(tensor.dtype().bits / 8) +
                       "', 'fortran_order': False, 'shape': (";
  for (const int64_t extent : tensor.shape()) header += std::to_string(extent) + ",";
  header += ")}\n";
  std::ofstream file(path, std::ios::binary);
  file << "\x93NUMPY\x01" << '\0' << static_cast<char>(header.size()) << '\0' << header;
  file.write(static_cast<const char*>(tensor.data()), BytesOf(tensor));
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const detfuse::Plan plan = detfuse::Plan::Load(words.at(1));
  std::vector<detfuse::HostTensor> inputs;
  inputs.reserve(plan.input_count());
  for (size_t i = 0; i < plan.input_count(); ++i)
    inputs.push_back(Load(words.at(3 + i), *plan.input(i)));
  const detfuse::Outputs outputs = detfuse::Execution(plan).Run({inputs.begin(), inputs.end()});
  for (size_t i = 0; i < outputs.size(); ++i)
    Save(words.at(2) + "/" + std::to_string(i) + ".npy", outputs[i]);
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
