//! Addresses and routes on the loopback interface of the network that a socket belongs to.
//!
//! Each call takes `CAP_NET_ADMIN` in that network's user namespace. Its owner has that from outside too.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use ipnet::IpNet;

use super::check;

/// The same in every network namespace.
const LOOPBACK_INDEX: i32 = 1;
const RTF_LOCAL: u32 = 0x8000_0000;

/// The kernel's `in6_rtmsg`, whose fields libc keeps private.
#[repr(C)]
#[derive(Default)]
struct Ipv6Route {
    destination: [u8; 16],
    source_and_gateway: [[u8; 16]; 2],
    kind: u32,
    destination_bits: u16,
    source_bits: u16,
    metric: u32,
    info: libc::c_ulong,
    flags: u32,
    interface: i32,
}

fn sockaddr(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as _));
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
}

/// # Safety
/// `argument` is of the type that `request` reads on a socket of that family.
unsafe fn control<T>(socket: BorrowedFd<'_>, request: libc::c_ulong, argument: &T) -> io::Result<()> {
    // SAFETY: the kernel only reads `argument`, whose type the caller vouches for.
    match check(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, std::ptr::from_ref(argument)) }) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
        _ => Ok(()),
    }
}

fn check_family(socket: BorrowedFd<'_>, address: IpAddr) -> io::Result<()> {
    use rustix::net::AddressFamily;
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let is_same = rustix::net::sockopt::socket_domain(socket)? == family;
    is_same.then_some(()).ok_or_else(|| rustix::io::Errno::AFNOSUPPORT.into())
}

/// Gives the interface one more address. `socket` must be of its family.
pub fn add_address(socket: BorrowedFd<'_>, address: IpAddr) -> io::Result<()> {
    check_family(socket, address)?;
    match address {
        IpAddr::V4(address) => {
            let mut ifr_name = [0; libc::IFNAMSIZ];
            // Under the name `lo` it would replace 127.0.0.1.
            ifr_name[..4].copy_from_slice(&b"lo:1".map(|byte| byte as _));
            let with =
                |ifru_addr| libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_addr } };
            // SAFETY: on an IPv4 socket both requests read an `ifreq` that holds an address.
            unsafe {
                control(socket, libc::SIOCSIFADDR, &with(sockaddr(address)))?;
                control(socket, libc::SIOCSIFNETMASK, &with(sockaddr(Ipv4Addr::BROADCAST)))
            }
        }
        IpAddr::V6(address) => {
            let request = libc::in6_ifreq {
                ifr6_addr: libc::in6_addr { s6_addr: address.octets() },
                ifr6_prefixlen: Ipv6Addr::BITS,
                ifr6_ifindex: LOOPBACK_INDEX,
            };
            // SAFETY: on an IPv6 socket this request reads an `in6_ifreq`.
            unsafe { control(socket, libc::SIOCSIFADDR, &request) }
        }
    }
}

/// Routes `range` to the interface. `socket` must be of its family.
pub fn add_route(socket: BorrowedFd<'_>, range: IpNet) -> io::Result<()> {
    check_family(socket, range.addr())?;
    match range {
        IpNet::V4(range) => {
            // SAFETY: `rtentry` is integers and one pointer, for which zeros are valid.
            let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
            (route.rt_dst, route.rt_genmask) = (sockaddr(range.network()), sockaddr(range.netmask()));
            route.rt_flags = libc::RTF_UP;
            // The kernel reads a whole name's length there.
            let name: &[u8; libc::IFNAMSIZ] = b"lo\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
            route.rt_dev = name.as_ptr().cast_mut().cast();
            // SAFETY: on an IPv4 socket this request reads an `rtentry`, and the name that it points to.
            unsafe { control(socket, libc::SIOCADDRT, &route) }
        }
        IpNet::V6(range) => {
            let route = Ipv6Route {
                destination: range.network().octets(),
                destination_bits: range.prefix_len().into(),
                kind: libc::RTN_UNICAST.into(),
                // Without the second flag, an IPv6 route to this interface rejects everything.
                flags: u32::from(libc::RTF_UP) | RTF_LOCAL,
                interface: LOOPBACK_INDEX,
                ..Ipv6Route::default()
            };
            // SAFETY: on an IPv6 socket this request reads an `in6_rtmsg`.
            unsafe { control(socket, libc::SIOCADDRT, &route) }
        }
    }
}
