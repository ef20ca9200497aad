#include <algorithm>
#include <cctype>
#include <iterator>
#include <sstream>

#include "stand_in/ptx.h"

namespace stand_in {
namespace {

using Words = std::vector<std::string>;

void RequirePtx(bool condition) { Require(condition, CUDA_ERROR_INVALID_PTX); }

Words WordsOf(std::string text) {
  std::ranges::replace_if(
      text, [](char c) { return std::string_view(",(){}").find(c) != std::string_view::npos; },
      ' ');
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

class Parser {
 public:
  Kernel Parse(const std::string& ptx) {
    const std::size_t entry = ptx.find(".entry");
    const std::size_t body = ptx.find('{', entry);
    RequirePtx(body != std::string::npos);
    const Words head = WordsOf(ptx.substr(entry, body - entry));
    kernel_.name = head.at(1);
    for (std::size_t i = 2; i < head.size(); i += 3) {
      RequirePtx(head.at(i) == ".param" && head.at(i + 1) == ".u64");
      kernel_.parameters.push_back(names_["[" + head.at(i + 2) + "]"] = NewRegister(0));
    }
    std::istringstream statements(ptx.substr(body));
    for (std::string statement; std::getline(statements, statement, ';');) Add(WordsOf(statement));
    for (const auto& [at, label] : branches_) {
      RequirePtx(labels_.contains(label));
      kernel_.code[at].target = labels_[label];
    }
    kernel_.code.emplace_back();
    return kernel_;
  }

 private:
  int NewRegister(std::uint64_t value) {
    kernel_.registers.push_back(value);
    return static_cast<int>(kernel_.registers.size() - 1);
  }

  int Operand(const std::string& word) {
    if (std::isdigit(static_cast<unsigned char>(word[0])) != 0)
      return NewRegister(std::stoull(word));
    RequirePtx(names_.contains(word));
    return names_[word];
  }

  void Add(Words words) {
    if (!words.empty() && words[0].ends_with(':')) {
      labels_[words[0].substr(0, words[0].size() - 1)] = kernel_.code.size();
      words.erase(words.begin());
    }
    if (words.empty()) return;
    if (words[0] == ".reg") {
      for (std::size_t i = 2; i < words.size(); ++i) names_[words[i]] = NewRegister(0);
      return;
    }
    Kernel::Instruction instruction;
    if (words[0].starts_with('@')) {
      instruction.guard = Operand(words[0].substr(1));
      words.erase(words.begin());
    }
    Decode(words, instruction);
    kernel_.code.push_back(instruction);
  }

  void Decode(const Words& words, Kernel::Instruction& out) {
    static const std::map<std::string, std::pair<Op, std::size_t>> kOps = {
        {"mov", {Op::kMove, 2}},
        {"cvt.u64", {Op::kMove, 2}},
        {"cvta.to.global", {Op::kMove, 2}},
        {"ld.param", {Op::kMove, 2}},
        {"add", {Op::kAdd, 3}},
        {"mad.lo", {Op::kMultiplyAdd, 4}},
        {"div", {Op::kDivide, 3}},
        {"rem", {Op::kRemainder, 3}},
        {"setp.eq", {Op::kEqual, 3}},
        {"setp.ne", {Op::kUnequal, 3}},
        {"setp.ge", {Op::kAtLeast, 3}},
        {"selp", {Op::kSelect, 4}},
        {"ld.global", {Op::kLoad, 2}},
        {"ld.global.v2", {Op::kLoad, 3}},
        {"st.global", {Op::kStore, 2}},
        {"st.global.v2", {Op::kStore, 3}}};
    if (words[0] == "ret") return;
    if (words[0] == "bra") {
      out.op = Op::kBranch;
      branches_[kernel_.code.size()] = words.at(1);
      return;
    }
    const std::size_t type = words[0].rfind(".u");
    const auto known = kOps.find(words[0].substr(0, type));
    RequirePtx(type != std::string::npos && known != kOps.end() &&
               known->second.second == words.size() - 1);
    out.op = words.back() == "%globaltimer" ? Op::kClock : known->second.first;
    out.bytes = std::stoul(words[0].substr(type + 2)) / 8;
    for (std::size_t i = 1; i < words.size(); ++i) {
      const std::string& word = words[i];
      if (!word.starts_with("[%")) {
        out.operands.push_back(Operand(word));
        continue;
      }
      const std::size_t plus = word.find_first_of("+]");
      out.operands.insert(out.operands.begin(),
                          {Operand(word.substr(1, plus - 1)),
                           Operand(word[plus] == '+' ? word.substr(plus + 1) : "0")});
    }
  }

  Kernel kernel_;
  std::map<std::string, int> names_ = {{"%ctaid.x", Kernel::kBlock},
                                       {"%ntid.x", Kernel::kWidth},
                                       {"%tid.x", Kernel::kThread},
                                       {"%globaltimer", Kernel::kAlways}};
  std::map<std::string, std::size_t> labels_;
  std::map<std::size_t, std::string> branches_;
};

}  // namespace

Kernel Parse(const std::string& ptx) { return Parser().Parse(ptx); }

}  // namespace stand_in
