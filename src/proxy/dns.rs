//! The sandbox's name server. It sends no query out: an allowed name gets a stand-in address, and is
//! resolved outside only when that is dialled.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::{CLIENT_TIMEOUT, Proxy};
use crate::policy::host::{Host, Target};
use crate::policy::resolver::{RESOLVER, STAND_INS};

/// A wildcard allows any number of names. Past this many, the oldest is forgotten.
const MAX_NAMES: usize = 16_384;
const MAX_QUERY_BYTES: usize = 1232;
const TTL_SECONDS: u32 = 60;
/// A client that has resolved a name once makes many connections to it, and expects to wait for no more lookups.
const REAL_ADDRESSES_LAST: Duration = Duration::from_secs(2);

/// Which name each stand-in address is for.
#[derive(Default)]
pub struct StandIns {
    addresses: BTreeMap<String, Ipv4Addr>,
    names: BTreeMap<Ipv4Addr, String>,
    oldest_first: VecDeque<Ipv4Addr>,
    /// What the names of some stand-ins resolved to outside, and when.
    real: BTreeMap<Ipv4Addr, (Instant, Vec<IpAddr>)>,
}

impl StandIns {
    fn address_of(&mut self, name: &str) -> Ipv4Addr {
        if let Some(address) = self.addresses.get(name) {
            return *address;
        }
        // By the name, so that an address which a client has kept from another run means no other host.
        let mut hasher = DefaultHasher::new();
        let next = || {
            name.hash(&mut hasher);
            Ipv4Addr::from_bits(hasher.finish() as u32) & STAND_INS.hostmask() | STAND_INS.network()
        };
        // The first few are the resolver's and the sandbox's own.
        let is_free = |address: &Ipv4Addr| address > RESOLVER.ip() && !self.names.contains_key(address);
        let address = std::iter::repeat_with(next).find(is_free).expect("the sequence has no end");
        if self.oldest_first.len() == MAX_NAMES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.real.remove(&oldest);
            self.names.remove(&oldest).and_then(|name| self.addresses.remove(&name));
        }
        self.oldest_first.push_back(address);
        self.names.insert(address, name.to_owned());
        self.addresses.insert(name.to_owned(), address);
        address
    }

    fn of(&self, host: &Host) -> Option<Ipv4Addr> {
        if let Host::Name(name) = host { self.addresses.get(name).copied() } else { None }
    }

    /// The real addresses of `target`, if it has a stand-in and has just been resolved.
    pub fn recent_addresses(&self, target: &Target) -> Option<Vec<SocketAddr>> {
        let (resolved, addresses) = self.real.get(&self.of(&target.host)?)?;
        let addresses = addresses.iter().map(|address| (*address, target.port).into());
        (resolved.elapsed() < REAL_ADDRESSES_LAST).then(|| addresses.collect())
    }

    pub fn remember(&mut self, target: &Target, addresses: &[SocketAddr]) {
        let found = (Instant::now(), addresses.iter().map(SocketAddr::ip).collect());
        self.real.extend(self.of(&target.host).map(|stand_in| (stand_in, found)));
    }

    /// `target`, by its name if it is a stand-in.
    pub fn named(&self, target: Target) -> Target {
        match target.host {
            Host::Address(IpAddr::V4(address)) if let Some(name) = self.names.get(&address) => {
                Target { host: Host::Name(name.clone()), ..target }
            }
            _ => target,
        }
    }
}

/// The address that a reverse lookup asks about.
fn reversed(name: &str) -> Option<Ipv4Addr> {
    let backwards: Ipv4Addr = name.strip_suffix(".in-addr.arpa")?.parse().ok()?;
    Some(Ipv4Addr::from_bits(backwards.to_bits().swap_bytes()))
}

impl Proxy {
    pub(super) async fn serve_queries(&self, socket: UdpSocket) {
        let mut query = [0; MAX_QUERY_BYTES];
        loop {
            if let Ok((length, client)) = socket.recv_from(&mut query).await
                && let Some(reply) = self.reply_to(&query[..length]).await
            {
                let _ = socket.send_to(&reply, client).await;
            }
        }
    }

    /// Over TCP, each message has its length before it.
    pub(super) async fn serve_query_stream(&self, mut client: TcpStream) {
        let mut serve_one = async || {
            let length = Some(client.read_u16().await.ok()?.into()).filter(|it| *it <= MAX_QUERY_BYTES)?;
            let mut query = vec![0; length];
            client.read_exact(&mut query).await.ok()?;
            let reply = self.reply_to(&query).await?;
            client.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).await.ok()
        };
        while let Ok(Some(())) = timeout(CLIENT_TIMEOUT, serve_one()).await {}
    }

    /// None for what is not a query.
    pub(super) async fn reply_to(&self, query: &[u8]) -> Option<Vec<u8>> {
        let (id, flags) = (simple_dns::header_buffer::id(query).ok()?, PacketFlag::RESPONSE);
        (!simple_dns::header_buffer::has_flags(query, flags).ok()?).then_some(())?;
        let mut reply = Packet::new_reply(id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let query = Packet::parse(query).ok().filter(|query| query.opcode() == OPCODE::StandardQuery);
        match query.as_ref().map(|query| &query.questions[..]) {
            Some([question]) => {
                reply.questions.push(question.clone());
                let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data);
                match self.look_up(question).await {
                    Ok(data) => reply.answers.extend(data.map(record)),
                    Err(code) => *reply.rcode_mut() = code,
                }
            }
            _ => *reply.rcode_mut() = RCODE::FormatError,
        }
        reply.build_bytes_vec_compressed().ok()
    }

    /// None: the name exists, and has no record of that type.
    async fn look_up(&self, question: &Question<'_>) -> Result<Option<RData<'static>>, RCODE> {
        let labels: Vec<_> = question.qname.as_bytes().map(String::from_utf8_lossy).collect();
        let Ok(Host::Name(name)) = labels.join(".").parse() else { return Err(RCODE::NameError) };
        let is_local = name == "localhost" || name.ends_with(".localhost");
        match question.qtype {
            QTYPE::TYPE(TYPE::A) if is_local => Ok(Some(RData::A(Ipv4Addr::LOCALHOST.into()))),
            QTYPE::TYPE(TYPE::AAAA) if is_local => Ok(Some(RData::AAAA(Ipv6Addr::LOCALHOST.into()))),
            QTYPE::TYPE(TYPE::PTR) => {
                let name = reversed(&name).and_then(|it| self.stand_ins.borrow().names.get(&it).cloned());
                let name = name.ok_or(RCODE::NameError)?;
                Ok(Some(RData::PTR(Name::new_unchecked(&name).into_owned().into())))
            }
            QTYPE::TYPE(TYPE::A) => {
                self.admit_name(&Host::Name(name.clone())).await.or(Err(RCODE::NameError))?;
                Ok(Some(RData::A(self.stand_ins.borrow_mut().address_of(&name).into())))
            }
            // A client asks for these beside the address, and one lookup is to be one request.
            _ if is_local || self.rules().admit_name(&Host::Name(name)).is_ok() => Ok(None),
            _ => Err(RCODE::NameError),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stand_in_keeps_its_name_or_is_forgotten() {
        let mut stand_ins = StandIns::default();
        let dialled = |stand_ins: &StandIns, address: Ipv4Addr| {
            stand_ins.named(Target { host: Host::Address(address.into()), port: 1 }).host.to_string()
        };
        let first = stand_ins.address_of("first");
        assert_eq!((stand_ins.address_of("first"), &*dialled(&stand_ins, first)), (first, "first"));
        let last = (0..MAX_NAMES)
            .map(|index| stand_ins.address_of(&format!("n{index}")))
            .collect::<Vec<_>>()
            .pop()
            .unwrap();
        assert_eq!(dialled(&stand_ins, last), format!("n{}", MAX_NAMES - 1));
        assert_eq!(dialled(&stand_ins, first), first.to_string());
        assert_eq!((stand_ins.address_of("first"), stand_ins.names.len()), (first, MAX_NAMES));
    }
}
