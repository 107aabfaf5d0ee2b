#include "runtime/artifact.h"

#include <atomic>
#include <cstring>
#include <map>

#include "base/mapped_file.h"
#include "runtime/plan_codec.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace detfuse {
namespace {

constexpr std::string_view kMagic =
    "\x89"
    "DFA\r\n\x1a\n";

struct Header {
  char magic[8];
  uint64_t version, payload_bytes, checksum;
};

StatusOr<Header> ReadHeader(std::string_view bytes) {
  if (!kMagic.starts_with(bytes.substr(0, kMagic.size()))) {
    return bytes.starts_with(kMagic.substr(0, 4))
               ? DataLossError("the artifact was altered, as by a transfer in text mode")
               : InvalidArgumentError(
                     "it is not a detfuse artifact, or its first bytes were altered");
  }
  if (bytes.size() < sizeof(Header))
    return DataLossError("the artifact is cut short, at ", bytes.size(), " bytes");
  Header header;
  std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.version == 0 || header.version > UINT8_MAX)
    return DataLossError("the artifact was altered: there is no version ", header.version);
  if (header.version > kArtifactVersion) {
    return InvalidArgumentError("the artifact has version ", header.version,
                                ", which is newer than the ", kArtifactVersion,
                                " that this detfuse reads; update detfuse");
  }
  return header;
}

// `checksum` is what the payload has now.
StatusOr<std::vector<Plan>> Decode(std::string_view bytes, const Header& header, uint64_t checksum,
                                   const std::shared_ptr<const void>& owner) {
  const size_t payload_bytes = bytes.size() - sizeof(header);
  if (payload_bytes < header.payload_bytes && checksum != header.checksum) {
    return DataLossError("the artifact is cut short: it has ", bytes.size(), " of its ",
                         sizeof(header) + header.payload_bytes, " bytes");
  }
  if (checksum != header.checksum || payload_bytes != header.payload_bytes)
    return DataLossError("the artifact was altered: its checksum does not match");
  auto plans = DecodePlans(bytes, sizeof(header), header.version, owner);
  if (!plans) return DataLossError("the artifact was altered: its contents are malformed");
  return *std::move(plans);
}

uint64_t ChecksumOf(std::string_view bytes) {
  return XXH3_64bits(bytes.data() + sizeof(Header), bytes.size() - sizeof(Header));
}

// It does not go through the mapping, where the weights of other plans would then take memory.
uint64_t ChecksumOf(const MappedFile& file) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  file.Scan(sizeof(Header), [&](std::string_view piece) {
    XXH3_64bits_update(&state, piece.data(), piece.size());
  });
  return XXH3_64bits_digest(&state);
}

// A file that was only touched, renamed or copied over with the same bytes is still good.
std::function<Status()> Watch(const std::shared_ptr<const MappedFile>& file, uint64_t checksum,
                              const Path& path) {
  const auto checked = std::make_shared<std::atomic<int64_t>>(file->first_stamp());
  return [=]() -> Status {
    const int64_t stamp = file->Stamp();
    if (stamp == *checked) return {};
    if (ChecksumOf(*file) != checksum) {
      return DataLossError(path.string(), " was written over while its weights were in use; load ",
                           "it again, and in future rename a new file into its place");
    }
    *checked = stamp;
    return {};
  };
}

}  // namespace

std::string EncodeArtifact(const std::vector<Plan>& plans) {
  std::string bytes(sizeof(Header), '\0');
  EncodePlans(plans, bytes);
  Header header{{}, kArtifactVersion, bytes.size() - sizeof(Header), ChecksumOf(bytes)};
  kMagic.copy(header.magic, sizeof(header.magic));
  std::memcpy(bytes.data(), &header, sizeof(header));
  return bytes;
}

StatusOr<std::vector<Plan>> DecodeArtifact(std::string_view bytes, bool lasting) {
  ASSIGN_OR_RETURN(const Header header, ReadHeader(bytes));
  const std::shared_ptr<const void> unowned(std::shared_ptr<void>(), bytes.data());
  return Decode(bytes, header, ChecksumOf(bytes), lasting ? unowned : nullptr);
}

StatusOr<std::vector<Plan>> ReadArtifact(const Path& path) {
  ASSIGN_OR_RETURN(const auto file, MappedFile::Open(path));
  ASSIGN_OR_RETURN(const Header header, Annotate(ReadHeader(file->bytes()), path.string()));
  ASSIGN_OR_RETURN(std::vector<Plan> plans,
                   Annotate(Decode(file->bytes(), header, ChecksumOf(*file), file), path.string()));
  const auto watch = Watch(file, header.checksum, path);
  for (Plan& plan : plans) plan.check_constants = watch;
  return plans;
}

Status CopyGpuWeights(std::vector<Plan>& plans) {
  std::map<const std::byte*, HostMemory> copies;
  for (Plan& plan : plans) {
    if (plan.on_cpu() || !plan.check_constants) continue;
    HostMemory& copy = copies[plan.constants.get()];
    if (!copy) {
      ASSIGN_OR_RETURN(copy, Annotate(AllocateHost(plan.constant_bytes), "the weights"));
      std::copy_n(plan.constants.get(), plan.constant_bytes, copy.get());
    }
    RETURN_IF_ERROR(std::exchange(plan.check_constants, nullptr)());
    plan.constants = copy;
  }
  return {};
}

}  // namespace detfuse
