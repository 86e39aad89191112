//! Writing nftables rules to the kernel. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const TABLE: &[u8] = b"sandbox-run\0";
const NESTED: u16 = 0x8000;
const VERDICT_REGISTER: u32 = 0;
const REGISTER: u32 = 1;

/// One step of a rule, encoded. A test that fails ends the rule.
pub type Step = Vec<u8>;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &parts.concat())
}

fn terminated(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

fn expression(name: &str, data: &[Vec<u8>]) -> Step {
    nested(1, &[terminated(1, name), nested(2, data)])
}

fn equals(value: &[u8]) -> Step {
    let operator = number(2, libc::NFT_CMP_EQ as u32);
    expression("cmp", &[number(1, REGISTER), operator, nested(3, &[attribute(1, value)])])
}

fn header_has(header: i32, offset: u32, value: &[u8]) -> Step {
    let load =
        [number(1, REGISTER), number(2, header as u32), number(3, offset), number(4, value.len() as u32)];
    [expression("payload", &load), equals(value)].concat()
}

/// Tests bytes of the IP header.
pub fn has_address(offset: u32, address: &[u8]) -> Step {
    header_has(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, address)
}

pub fn has_port(port: u16) -> Step {
    header_has(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, &port.to_be_bytes())
}

pub fn has_protocol(protocol: i32) -> Step {
    let load = [number(1, REGISTER), number(2, libc::NFT_META_L4PROTO as u32)];
    [expression("meta", &load), equals(&[protocol as u8])].concat()
}

/// `NF_ACCEPT` or `NF_DROP`.
pub fn verdict(code: i32) -> Step {
    expression(
        "immediate",
        &[number(1, VERDICT_REGISTER), nested(2, &[nested(2, &[number(1, code as u32)])])],
    )
}

/// To this port of the loopback address.
pub fn redirect(port: u16) -> Step {
    let load =
        expression("immediate", &[number(1, REGISTER), nested(2, &[attribute(1, &port.to_be_bytes())])]);
    [load, expression("redir", &[number(1, REGISTER)])].concat()
}

pub fn no_tracking() -> Step {
    expression("notrack", &[])
}

/// Changes that the kernel makes all together or not at all.
pub struct Batch(Vec<u8>);

impl Batch {
    pub fn new() -> Self {
        let mut batch = Self(Vec::new());
        batch.mark(libc::NFNL_MSG_BATCH_BEGIN);
        batch
    }

    pub fn add_table(&mut self, family: i32) {
        self.create(libc::NFT_MSG_NEWTABLE, family, &[attribute(1, TABLE)]);
    }

    /// A chain of this `kind` for the packets that the network's own processes send.
    pub fn add_chain(&mut self, family: i32, kind: &str, priority: i32, rules: &[Vec<Step>]) {
        let hook =
            nested(4, &[number(1, libc::NF_INET_LOCAL_OUT as u32), number(2, priority.cast_unsigned())]);
        let chain = [attribute(1, TABLE), terminated(3, kind), hook, terminated(7, kind)];
        self.create(libc::NFT_MSG_NEWCHAIN, family, &chain);
        for rule in rules {
            self.create(
                libc::NFT_MSG_NEWRULE,
                family,
                &[attribute(1, TABLE), terminated(2, kind), nested(4, rule)],
            );
        }
    }

    pub fn commit(mut self) -> io::Result<()> {
        self.mark(libc::NFNL_MSG_BATCH_END);
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::NETFILTER));
        let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        net::send(&socket, &self.0, SendFlags::empty())?;
        // The kernel works during that call, and answers only with errors: a header, and then the number.
        let mut answer = [0; 20];
        match net::recv(&socket, &mut answer, RecvFlags::DONTWAIT) {
            Err(rustix::io::Errno::AGAIN) => Ok(()),
            Err(cause) => Err(cause.into()),
            Ok(_) => {
                let [.., a, b, c, d] = answer;
                Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d])))
            }
        }
    }

    fn mark(&mut self, kind: i32) {
        self.push(kind, 0, [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8], &[]);
    }

    fn create(&mut self, kind: i32, family: i32, attributes: &[Vec<u8>]) {
        let flags = libc::NLM_F_CREATE | libc::NLM_F_APPEND;
        self.push(
            libc::NFNL_SUBSYS_NFTABLES << 8 | kind,
            flags,
            [family as u8, 0, 0, 0],
            &attributes.concat(),
        );
    }

    /// A netlink header without a sequence number or a sender, netfilter's header, and the body.
    fn push(&mut self, kind: i32, flags: i32, header: [u8; 4], body: &[u8]) {
        self.0.extend((20 + body.len() as u32).to_ne_bytes());
        self.0.extend([kind, flags | libc::NLM_F_REQUEST].map(|field| (field as u16).to_ne_bytes()).concat());
        self.0.extend([0; 8].iter().chain(&header).chain(body));
    }
}
