#include <algorithm>

#include "ir/builder.h"
#include "ir/text.h"
#include "ir/type_parser.h"
#include "ir/verifier.h"
#include "runtime/random.h"

namespace detfuse {
namespace {

StatusOr<Attribute> ParseAttribute(Lexer& lexer, const Attribute& like) {
  if (std::holds_alternative<int64_t>(like)) return lexer.Integer();
  if (std::holds_alternative<float>(like)) return lexer.Float();
  if (std::holds_alternative<std::string>(like)) return lexer.Identifier();
  if (std::holds_alternative<bool>(like)) {
    if (lexer.Accept("true")) return Attribute(true);
    if (lexer.Accept("false")) return Attribute(false);
    return lexer.Expected("true or false");
  }
  if (std::holds_alternative<Dim>(like)) return ParseExtent(lexer);
  RETURN_IF_ERROR(lexer.Expect("["));
  if (std::holds_alternative<Shape>(like))
    return lexer.Values("]", [&] { return ParseExtent(lexer); });
  if (std::holds_alternative<Numbers>(like))
    return lexer.Values("]", [&] { return lexer.Float(); });
  return lexer.Values("]", [&] { return lexer.Integer(); });
}

Status NamedAttribute(Lexer& lexer, const OpDef& op, Attributes& attributes) {
  const size_t mark = lexer.Mark();
  ASSIGN_OR_RETURN(const std::string name, lexer.Identifier());
  const auto def = std::ranges::find(op.attributes, name, &AttributeDef::name);
  if (def == op.attributes.end()) return lexer.Fail(mark, op.name, " has no attribute ", name);
  if (attributes.contains(name)) return lexer.Fail(mark, name, " is given twice");
  RETURN_IF_ERROR(lexer.Expect("="));
  ASSIGN_OR_RETURN(attributes[name], ParseAttribute(lexer, def->value));
  return {};
}

// Reads a list of all the elements, or one number for them all.
template <class T>
Status ParseElements(Lexer& lexer, const Tensor& tensor) {
  std::vector<T> elements;
  const auto element = [&]() -> Status {
    if constexpr (std::is_integral_v<T>) {
      ASSIGN_OR_RETURN(const int64_t value, lexer.Integer());
      if (static_cast<T>(value) != value) return lexer.Fail(lexer.Mark(), value, " does not fit");
      elements.push_back(value);
    } else {
      ASSIGN_OR_RETURN(const float value, lexer.Float());
      elements.emplace_back(value);
    }
    return {};
  };
  const size_t mark = lexer.Mark();
  if (!lexer.Accept("[")) {
    RETURN_IF_ERROR(element());
    std::fill_n(tensor.as<T>(), tensor.size(), elements[0]);
    return {};
  }
  RETURN_IF_ERROR(lexer.List("]", element));
  if (std::ssize(elements) != tensor.size())
    return lexer.Fail(mark, elements.size(), " elements cannot fill ", Bracketed(tensor.shape));
  std::ranges::copy(elements, tensor.as<T>());
  return {};
}

class Parser {
 public:
  Parser(std::string_view text, const OpTable& ops, int64_t max_inline_bytes)
      : lexer_(text, true), ops_(ops), max_inline_bytes_(max_inline_bytes) {}

  StatusOr<Graph> Run(const Path& model) && {
    RETURN_IF_ERROR(Header(model));
    RETURN_IF_ERROR(lexer_.Expect("graph"));
    ASSIGN_OR_RETURN(graph_.name, lexer_.Name("@"));
    RETURN_IF_ERROR(lexer_.Expect("("));
    RETURN_IF_ERROR(lexer_.List(")", [&] { return Input(); }));
    graph_.excess_precision = lexer_.Accept("excess_precision");
    RETURN_IF_ERROR(lexer_.Expect("{"));
    while (lexer_.Accept("let")) RETURN_IF_ERROR(Let());
    while (!lexer_.Accept("return")) {
      RETURN_IF_ERROR(lexer_.Accept("group") ? GroupBlock() : Definition(nullptr));
    }
    const size_t mark = lexer_.Mark();
    RETURN_IF_ERROR(lexer_.List("}", [&] { return Result(); }));
    RETURN_IF_ERROR(lexer_.ExpectEnd());
    const Node* culprit = nullptr;
    const Status verdict = Verify(graph_, &culprit).status();
    RETURN_IF_ERROR(lexer_.At(culprit ? marks_.at(culprit) : mark, verdict));
    return std::move(graph_);
  }

 private:
  Status Header(const Path& model) {
    if (const size_t mark = lexer_.Mark(); lexer_.Accept("dfir")) {
      ASSIGN_OR_RETURN(const int64_t version, lexer_.Integer());
      if (version != kTextVersion)
        return lexer_.Fail(mark, "the text has format ", version, " and this detfuse reads format ",
                           kTextVersion);
    }
    if (const size_t mark = lexer_.Mark(); lexer_.Accept("weights")) {
      ASSIGN_OR_RETURN(const std::string name, lexer_.String());
      ASSIGN_OR_RETURN(const std::string bytes, lexer_.At(mark, ReadFileBeside(model, name)));
      ASSIGN_OR_RETURN(weights_, lexer_.At(mark, Annotate(DecodeSafetensors(bytes), name)));
    }
    return {};
  }

  Status Define(size_t mark, const std::string& name, Node* node) {
    node->name = name;
    marks_[node] = mark;
    RETURN_IF_ERROR(lexer_.At(mark, CheckNodeCount(marks_.size())));
    if (values_.try_emplace(name, node).second) return {};
    return lexer_.Fail(mark, "%", PrintName(name), " is defined twice");
  }

  StatusOr<Node*> Use() {
    const size_t mark = lexer_.Mark();
    ASSIGN_OR_RETURN(const std::string name, lexer_.Name("%"));
    if (values_.contains(name)) return values_[name];
    return lexer_.Fail(mark, "%", PrintName(name), " is not defined");
  }

  Status Input() {
    const size_t mark = lexer_.Mark();
    ASSIGN_OR_RETURN(const std::string name, lexer_.Name("%"));
    RETURN_IF_ERROR(lexer_.Expect(":"));
    ASSIGN_OR_RETURN(const Type type, ParseType(lexer_));
    ASSIGN_OR_RETURN(Node * input, lexer_.At(mark, builder_.Input(name, type)));
    return Define(mark, name, input);
  }

  Status Let() {
    auto& [symbol, value] = graph_.definitions.emplace_back();
    ASSIGN_OR_RETURN(symbol, lexer_.Identifier());
    RETURN_IF_ERROR(lexer_.Expect("="));
    ASSIGN_OR_RETURN(value, ParseExtent(lexer_));
    return {};
  }

  Status Result() {
    ASSIGN_OR_RETURN(Node * value, Use());
    Output& output = graph_.outputs.emplace_back(Output{value->name, value});
    if (lexer_.Accept("as")) {
      ASSIGN_OR_RETURN(output.name, lexer_.String());
    }
    return {};
  }

  Status GroupBlock() {
    RETURN_IF_ERROR(StageBlock(false));
    while (lexer_.Accept("then")) RETURN_IF_ERROR(StageBlock(true));
    return {};
  }

  Status StageBlock(bool chained) {
    const auto stage = std::make_shared<Stage>(Stage{.chained = chained});
    ASSIGN_OR_RETURN(stage->family, lexer_.Identifier());
    if (lexer_.Accept("lanes")) {
      for (int* lanes : {&stage->load_lanes, &stage->epilogue_lanes}) {
        RETURN_IF_ERROR(lexer_.Expect(lanes == &stage->load_lanes ? "(" : ","));
        ASSIGN_OR_RETURN(const int64_t count, lexer_.Integer());
        *lanes = std::clamp(count, -kMaxExtent, kMaxExtent);
      }
      RETURN_IF_ERROR(lexer_.Expect(")"));
    }
    RETURN_IF_ERROR(lexer_.Expect("{"));
    while (!lexer_.Accept("}")) RETURN_IF_ERROR(Definition(stage));
    return {};
  }

  Status Definition(const std::shared_ptr<Stage>& stage) {
    const size_t mark = lexer_.Mark();
    if (!lexer_.Peek('%'))
      return lexer_.Expected(stage ? "a definition or }" : "a definition or return");
    ASSIGN_OR_RETURN(const std::string name, lexer_.Name("%"));
    RETURN_IF_ERROR(lexer_.Expect("="));
    ASSIGN_OR_RETURN(Node * node, lexer_.Accept("constant") ? Literal()
                                  : lexer_.Accept("random") ? Random()
                                  : lexer_.Accept("weight") ? Weight()
                                                            : Operation());
    node->stage = stage;
    if (lexer_.Accept("from")) {
      ASSIGN_OR_RETURN(node->source, lexer_.String());
    }
    RETURN_IF_ERROR(Define(mark, name, node));
    return lexer_.At(mark, Verify(*node).status());
  }

  // Reads `: type`, and adds a constant of zeros.
  StatusOr<Node*> Zeros() {
    RETURN_IF_ERROR(lexer_.Expect(":"));
    const size_t mark = lexer_.Mark();
    ASSIGN_OR_RETURN(const Type type, ParseType(lexer_));
    if (!IsConstant(type.shape))
      return lexer_.Fail(mark, "the shape of a constant cannot hold symbols");
    const Dim bytes = Product(type.shape) * SizeOf(type.dtype);
    inline_bytes_ = SaturatingAdd(inline_bytes_, std::max<int64_t>(*bytes.constant(), 0));
    if (inline_bytes_ > max_inline_bytes_ && CheckSize(Evaluate(type.shape, {})).ok()) {
      return lexer_.Fail(mark, "the text's own constants are past the limit of ", max_inline_bytes_,
                         " bytes; put them in a weight file");
    }
    ASSIGN_OR_RETURN(const Tensor value,
                     lexer_.At(mark, Tensor::Allocate(type.dtype, Evaluate(type.shape, {}))));
    Node* node = builder_.Constant(value);
    node->type = type;
    return node;
  }

  // The type follows the elements but decides how they are read, so they are read twice.
  StatusOr<Node*> Literal() {
    Lexer elements = lexer_;
    const auto skip = [&] { return lexer_.Float().status(); };
    RETURN_IF_ERROR(lexer_.Accept("[") ? lexer_.List("]", skip) : skip());
    ASSIGN_OR_RETURN(Node * node, Zeros());
    RETURN_IF_ERROR(VisitDType(
        node->type.dtype, [&]<class T>(T) { return ParseElements<T>(elements, node->value); }));
    RETURN_IF_ERROR(elements.Expect(":"));
    return node;
  }

  StatusOr<Node*> Random() {
    ASSIGN_OR_RETURN(const int64_t seed, lexer_.Integer());
    ASSIGN_OR_RETURN(const float scale, lexer_.Float());
    ASSIGN_OR_RETURN(Node * node, Zeros());
    FillRandom(node->value, seed, -scale, scale);
    return node;
  }

  StatusOr<Node*> Weight() {
    const size_t mark = lexer_.Mark();
    ASSIGN_OR_RETURN(const std::string key, lexer_.String());
    if (!weights_.contains(key)) return lexer_.Fail(mark, "no weight file holds ", Quoted(key));
    return WithStatedType(builder_.Constant(weights_[key]));
  }

  StatusOr<Node*> WithStatedType(Node* node) {
    if (lexer_.Accept(":")) {
      ASSIGN_OR_RETURN(node->type, ParseType(lexer_));
    }
    return node;
  }

  StatusOr<Node*> Operation() {
    const size_t mark = lexer_.Mark();
    ASSIGN_OR_RETURN(const std::string name, lexer_.Identifier());
    const bool opaque = name == OpaqueOp().name;
    if (!opaque && !ops_.contains(name)) return lexer_.Fail(mark, "there is no op ", name);
    const OpDef& op = opaque ? OpaqueOp() : ops_.at(name);
    RETURN_IF_ERROR(lexer_.Expect("("));
    ASSIGN_OR_RETURN(const std::vector<Node*> operands, lexer_.Values(")", [&] { return Use(); }));
    Attributes attributes;
    if (lexer_.Accept("{")) {
      RETURN_IF_ERROR(lexer_.List("}", [&] { return NamedAttribute(lexer_, op, attributes); }));
    }
    if (opaque && !lexer_.Peek(':')) return lexer_.Expected("its type");
    std::optional<DType> dtype;  // An op that converts may be valid only in its stated type.
    if (Lexer ahead = lexer_; op.takes == Takes::kAny && ahead.Accept(":")) {
      ASSIGN_OR_RETURN(const Type stated, ParseType(ahead));
      dtype = stated.dtype;
    }
    ASSIGN_OR_RETURN(Node * node, lexer_.At(mark, builder_.Add(op, operands, attributes, dtype)));
    return WithStatedType(node);
  }

  Lexer lexer_;
  const OpTable& ops_;
  const int64_t max_inline_bytes_;
  Graph graph_;
  Builder builder_{graph_};
  NamedTensors weights_;
  absl::flat_hash_map<std::string, Node*> values_;
  NodeMap<size_t> marks_;
  int64_t inline_bytes_ = 0;  // Of the constants that are not in the weight file.
};

}  // namespace

StatusOr<Attributes> ParseAttributes(std::string_view text, const OpDef& op) {
  const std::string closed = Cat(text, "}");
  Lexer lexer(closed);
  Attributes attributes;
  RETURN_IF_ERROR(lexer.List("}", [&] { return NamedAttribute(lexer, op, attributes); }));
  RETURN_IF_ERROR(lexer.ExpectEnd());
  return attributes;
}

StatusOr<Graph> Parse(std::string_view text, const OpTable& ops, const Path& model,
                      int64_t max_inline_bytes) {
  return Parser(text, ops, max_inline_bytes).Run(model);
}

}  // namespace detfuse
