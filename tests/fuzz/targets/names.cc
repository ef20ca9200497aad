// Tickets and addresses.

#include "base/check.h"
#include "fuzz/targets/target.h"
#include "protocol/codec.h"
#include "transport/address.h"

namespace tensorferry::fuzz {
namespace {

std::vector<std::string> AddressSeeds() {
  return {"decode", "local://blue/decode/0", "tcp://127.0.0.1:5555", "tcp://[fe80::1%lo]:1",
          "tcp://worker-0.test:65535?key=" + std::string(64, 'a')};
}

bool RunAddress(std::string_view input) {
  Accepts<InvalidArgument>([&] { transport::Address::ParseTcp(input); });
  transport::Address first;
  if (!Accepts<InvalidArgument>([&] { first = transport::Address::Parse(input, "own"); })) {
    return false;
  }
  const auto again = transport::Address::Parse(first.ToString(), "another");
  TF_CHECK(again.group == first.group && again.name == first.name && again.host == first.host &&
           again.port == first.port && again.key == first.key);
  return true;
}

std::vector<std::string> TicketSeeds() {
  std::vector<std::string> seeds;
  for (const std::string& address : AddressSeeds()) {
    seeds.push_back(protocol::EncodeTicket({0x0123456789abcdef, 300, address}));
  }
  return seeds;
}

bool RunTicket(std::string_view input) {
  protocol::TicketId first;
  if (!Accepts<InvalidArgument>([&] { first = protocol::DecodeTicket(input); })) return false;
  const protocol::TicketId again = protocol::DecodeTicket(protocol::EncodeTicket(first));
  TF_CHECK(again.owner == first.owner && again.id == first.id && again.address == first.address);
  return RunAddress(first.address);
}

}  // namespace

Target Ticket() { return {"ticket", TicketSeeds, RunTicket}; }
Target Address() { return {"address", AddressSeeds, RunAddress}; }

}  // namespace tensorferry::fuzz
