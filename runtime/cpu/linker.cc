#include "runtime/cpu/linker.h"

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "runtime/dtype.h"

namespace detfuse {
namespace {

// Jumps to a library's function, which may be out of a call's reach.
struct Stub {
#ifdef __aarch64__
  uint32_t code[2] = {0x58000050, 0xd61f0200};  // ldr x16, target; br x16
#else
  uint8_t code[8] = {0xff, 0x25, 2, 0, 0, 0};  // jmp *target(%rip)
#endif
  void* target;
};

// Portable x86 code converts halves by calls, which libgcc has only from GCC 12 on. A half is
// passed in the low bits of a float's register.
float ExtendHalf(float holder) {
  return static_cast<float>(std::bit_cast<Half>(uint16_t(std::bit_cast<uint32_t>(holder))));
}
float TruncateToHalf(float value) { return std::bit_cast<float>(uint32_t{Half(value).bits}); }

void* FindImport(const std::string& name) {
  if (name == "__extendhfsf2") return reinterpret_cast<void*>(ExtendHalf);
  if (name == "__truncsfhf2") return reinterpret_cast<void*>(TruncateToHalf);
  return dlsym(RTLD_DEFAULT, name.c_str());
}

// The two architectures number their relocations apart.
Status Relocate(uint32_t type, std::byte* place, uint64_t target) {
  const auto here = reinterpret_cast<uint64_t>(place);
  const auto set = [&](int lowest, int width, uint64_t value) {
    uint32_t word;
    std::memcpy(&word, place, sizeof word);
    const uint64_t mask = ((uint64_t{1} << width) - 1) << lowest;
    word = (word & ~mask) | (value << lowest & mask);
    std::memcpy(place, &word, sizeof word);
    return OkStatus();
  };
  const auto within_page = [&](int shift) { return set(10, 12, (target & 0xfff) >> shift); };
  switch (type) {
    case R_X86_64_PC32:
    case R_X86_64_PLT32:
    case R_AARCH64_PREL32:
      return set(0, 32, target - here);
    case R_AARCH64_CALL26:
    case R_AARCH64_JUMP26:
      return set(0, 26, (target - here) >> 2);
    case R_AARCH64_ADR_PREL_PG_HI21: {
      const uint64_t pages = (target >> 12) - (here >> 12);
      RETURN_IF_ERROR(set(29, 2, pages));
      return set(5, 19, pages >> 2);
    }
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC:
      return within_page(0);
    case R_AARCH64_LDST16_ABS_LO12_NC:
      return within_page(1);
    case R_AARCH64_LDST32_ABS_LO12_NC:
      return within_page(2);
    case R_AARCH64_LDST64_ABS_LO12_NC:
      return within_page(3);
    case R_AARCH64_LDST128_ABS_LO12_NC:
      return within_page(4);
    default:
      return UnavailableError("relocation ", type, " is not supported");
  }
}

// Nothing if that is past the end.
std::string_view Slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  return offset <= bytes.size() && size <= bytes.size() - offset ? bytes.substr(offset, size) : "";
}

template <class T>
std::vector<T> Table(std::string_view bytes) {
  std::vector<T> table(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(table.data()), table.size() * sizeof(T));
  return table;
}

// An object's place in the image. Its sections and symbols hold their offsets there.
class Object {
 public:
  // Adds its room to `size`.
  Status Place(std::string_view bytes, uint64_t& size) {
    const auto reserve = [&](uint64_t room, uint64_t alignment) {
      size = (size + alignment - 1) / alignment * alignment + room;
      return size - room;
    };
    bytes_ = bytes;
    const auto header = Table<Elf64_Ehdr>(Slice(bytes, 0, sizeof(Elf64_Ehdr)));
    if (header.empty() || !bytes.starts_with(ELFMAG) || header[0].e_type != ET_REL)
      return DataLossError("it is no object file");
    sections_ =
        Table<Elf64_Shdr>(Slice(bytes, header[0].e_shoff, header[0].e_shnum * sizeof(Elf64_Shdr)));
    for (Elf64_Shdr& section : sections_) {
      if (section.sh_type == SHT_SYMTAB && section.sh_link < sections_.size()) {
        symbols_ = Table<Elf64_Sym>(Contents(section));
        names_ = Contents(sections_[section.sh_link]);
      }
      if (!IsLoaded(section)) continue;
      if ((section.sh_flags & SHF_WRITE) != 0) return UnavailableError("it has variables");
      section.sh_addr =
          reserve(Contents(section).size(), std::clamp<uint64_t>(section.sh_addralign, 64, 4096));
    }
    for (Elf64_Sym& symbol : symbols_) {
      if (IsImport(symbol)) {
        symbol.st_value = reserve(sizeof(Stub), sizeof(Stub));
      } else if (symbol.st_shndx < sections_.size()) {
        symbol.st_value += sections_[symbol.st_shndx].sh_addr;
      }
    }
    end_ = size;
    return {};
  }

  // Returns the entry's address.
  StatusOr<void*> Load(std::byte* image, std::string_view entry) const {
    for (const Elf64_Shdr& section : sections_) {
      if (IsLoaded(section))
        Contents(section).copy(reinterpret_cast<char*>(image + section.sh_addr), section.sh_size);
    }
    for (const Elf64_Shdr& section : sections_) {
      if (section.sh_type == SHT_RELA) RETURN_IF_ERROR(RelocateAll(section, image));
    }
    StatusOr<void*> address = DataLossError("it lacks its entry");
    for (const Elf64_Sym& symbol : symbols_) {
      if (IsImport(symbol)) {
        const Stub stub{.target = FindImport(Cat(NameOf(symbol)))};
        if (!stub.target) return UnavailableError("no library has ", NameOf(symbol));
        std::memcpy(image + symbol.st_value, &stub, sizeof stub);
      } else if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && NameOf(symbol) == entry &&
                 symbol.st_value < end_) {
        address = image + symbol.st_value;
      }
    }
    return address;
  }

 private:
  static bool IsLoaded(const Elf64_Shdr& section) { return (section.sh_flags & SHF_ALLOC) != 0; }
  static bool IsImport(const Elf64_Sym& symbol) {
    return symbol.st_shndx == SHN_UNDEF && symbol.st_name != 0;
  }
  std::string_view Contents(const Elf64_Shdr& section) const {
    return Slice(bytes_, section.sh_offset, section.sh_size);
  }
  std::string_view NameOf(const Elf64_Sym& symbol) const {
    const std::string_view rest = names_.substr(std::min<size_t>(symbol.st_name, names_.size()));
    return rest.substr(0, rest.find('\0'));
  }

  Status RelocateAll(const Elf64_Shdr& list, std::byte* image) const {
    if (list.sh_info >= sections_.size() || !IsLoaded(sections_[list.sh_info])) return {};
    const Elf64_Shdr& section = sections_[list.sh_info];
    for (const auto& [offset, info, addend] : Table<Elf64_Rela>(Contents(list))) {
      if (ELF64_R_SYM(info) >= symbols_.size() || Slice(Contents(section), offset, 4).empty())
        return DataLossError("a relocation is out of range");
      const uint64_t symbol =
          reinterpret_cast<uint64_t>(image) + symbols_[ELF64_R_SYM(info)].st_value;
      RETURN_IF_ERROR(
          Relocate(ELF64_R_TYPE(info), image + section.sh_addr + offset, symbol + addend));
    }
    return {};
  }

  std::string_view bytes_, names_;
  uint64_t end_ = 0;  // Of its room in the image.
  std::vector<Elf64_Shdr> sections_;
  std::vector<Elf64_Sym> symbols_;
};

}  // namespace

StatusOr<HostMemory> Link(std::span<ObjectFile> objects) {
  const auto about = [&](size_t i) { return Cat("cannot link ", objects[i].entry); };
  std::vector<Object> placed(objects.size());
  uint64_t size = 1;
  for (size_t i = 0; i < objects.size(); ++i)
    RETURN_IF_ERROR(Annotate(placed[i].Place(objects[i].bytes, size), about(i)));
  ASSIGN_OR_RETURN(HostMemory image, Annotate(AllocatePages(size), "the kernels"));
  for (size_t i = 0; i < objects.size(); ++i) {
    ASSIGN_OR_RETURN(objects[i].address,
                     Annotate(placed[i].Load(image.get(), objects[i].entry), about(i)));
  }
  if (mprotect(image.get(), size, PROT_READ | PROT_EXEC) != 0)
    return UnavailableError("cannot make the kernels executable: ", std::strerror(errno));
  auto* start = reinterpret_cast<char*>(image.get());
  __builtin___clear_cache(start, start + size);
  return image;
}

}  // namespace detfuse
