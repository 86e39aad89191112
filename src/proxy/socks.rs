//! SOCKS5 (RFC 1928): CONNECT, without a login.

use std::io;
use std::net::IpAddr;

use hyper::StatusCode;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Failure;
use crate::policy::host::{Host, Target};

pub const VERSION: u8 = 5;

const NO_LOGIN: u8 = 0;
const NO_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;

#[derive(Clone, Copy)]
enum Reply {
    Succeeded = 0,
    NotAllowed = 2,
    Unreachable = 4,
    UnknownCommand = 7,
    UnknownAddress = 8,
}

async fn array<const N: usize>(client: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

/// As many bytes as the first one says.
async fn counted(client: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn reply(client: &mut (impl AsyncWrite + Unpin), reply: Reply) -> io::Result<()> {
    client.write_all(&[VERSION, reply as u8, 0, 1, 0, 0, 0, 0, 0, 0]).await
}

/// None: the client has been told that it cannot be served.
pub async fn read_request(client: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<Option<Target>> {
    client.read_u8().await?;
    if !counted(client).await?.contains(&NO_LOGIN) {
        return client.write_all(&[VERSION, NO_METHOD]).await.map(|()| None);
    }
    client.write_all(&[VERSION, NO_LOGIN]).await?;
    let [_, command, _, kind] = array(client).await?;
    let address = |address: IpAddr| Some(Host::Address(address.to_canonical()));
    let host = match kind {
        1 => address(array::<4>(client).await?.into()),
        3 => String::from_utf8(counted(client).await?).ok().and_then(|name| name.parse().ok()),
        4 => address(array::<16>(client).await?.into()),
        _ => return reply(client, Reply::UnknownAddress).await.map(|()| None),
    };
    match (command, host, client.read_u16().await?) {
        (CONNECT, Some(host), port @ 1..) => Ok(Some(Target { host, port })),
        (CONNECT, ..) => reply(client, Reply::UnknownAddress).await.map(|()| None),
        _ => reply(client, Reply::UnknownCommand).await.map(|()| None),
    }
}

pub async fn answer(client: &mut (impl AsyncWrite + Unpin), failure: Option<&Failure>) -> io::Result<()> {
    let code = match failure.map(|failure| failure.status) {
        None => Reply::Succeeded,
        Some(StatusCode::FORBIDDEN) => Reply::NotAllowed,
        Some(_) => Reply::Unreachable,
    };
    reply(client, code).await
}
