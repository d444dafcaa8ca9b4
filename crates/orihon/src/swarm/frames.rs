//! Frames on a stream. An empty one only shows that its sender is alive.

use std::time::Duration;

use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use libp2p::{PeerId, Stream, StreamProtocol};
use libp2p_stream::Control;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::wire;

pub const EMPTY: &[u8] = &[0; 4];
const PIECE_BYTES: usize = 64 << 10;
const OPENINGS: usize = 8;

#[derive(Debug)]
pub enum Broken {
    /// With the cause.
    Gone(String),
    Malformed(String),
}

/// Patience is for each piece, so that a large frame may take its time on a slow link.
async fn within<T>(
    patience: Duration,
    work: impl Future<Output = std::io::Result<T>>,
) -> Result<T, Broken> {
    let outcome = timeout(patience, work).await;
    let outcome = outcome.map_err(|_| Broken::Gone(format!("it was silent for {patience:?}")))?;
    let outcome = outcome.inspect_err(|error| tracing::debug!("{error}"));
    outcome.map_err(|_| Broken::Gone("its connection broke".into()))
}

/// libp2p drops a stream that arrives while another waits to be accepted. So a worker greets each
/// that it accepts with an empty frame, and one that ends before that is opened again.
pub async fn open(
    control: &mut Control,
    peer: PeerId,
    protocol: StreamProtocol,
) -> Result<Stream, Broken> {
    for _ in 0..OPENINGS {
        let opened = control.open_stream(peer, protocol.clone()).await;
        let mut stream = opened.map_err(|error| Broken::Gone(error.to_string()))?;
        if stream.read_exact(&mut [0; EMPTY.len()]).await.is_ok() {
            return Ok(stream);
        }
    }
    Err(Broken::Gone("it accepts no stream".into()))
}

pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    patience: Duration,
) -> Result<Option<T>, Broken> {
    let (mut stated, mut bytes) = ([0; 4], Vec::new());
    within(patience, stream.read_exact(&mut stated)).await?;
    let length = wire::length(u32::from_le_bytes(stated)).map_err(Broken::Malformed)?;
    while bytes.len() < length {
        let start = bytes.len();
        bytes.resize(length.min(start + PIECE_BYTES), 0);
        within(patience, stream.read_exact(&mut bytes[start..])).await?;
    }
    (length > 0).then(|| wire::decode(&bytes)).transpose().map_err(Broken::Malformed)
}

pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    frame: &[u8],
    patience: Duration,
) -> Result<(), Broken> {
    for piece in frame.chunks(PIECE_BYTES) {
        within(patience, stream.write_all(piece)).await?;
    }
    within(patience, stream.flush()).await
}

impl Broken {
    pub fn cause(self) -> String {
        let (Self::Gone(cause) | Self::Malformed(cause)) = self;
        cause
    }
}
