//! The least of an adapter: a kernel connection that is followed, taken over and given back.

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::net::{self, RecvFlags, SendFlags};
use tasio_client::{
    Candidate, Client, Direction, Errno, Fallback, Opener, ReadFlags, Review, Splice, Unsent,
};

use crate::support::eventually;

/// One end of a kernel connection. None of its calls blocks.
pub(crate) struct End<'a> {
    client: &'a Client,
    pub(crate) socket: TcpStream,
    pub(crate) candidate: Arc<Candidate>,
    pub(crate) splice: Option<Arc<Splice>>,
}

impl<'a> End<'a> {
    /// The connecting and the accepting end of a new connection.
    pub(crate) fn pair(client: &'a Client) -> (Self, Self) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let follow = |socket: TcpStream, opener| {
            socket.set_nodelay(true).unwrap();
            let candidate = client.follow(opener, Fallback::ShortLived).unwrap();
            Self { client, socket, candidate, splice: None }
        };
        (follow(near, Opener::Active), follow(listener.accept().unwrap().0, Opener::Passive))
    }

    /// The same, once both directions are in their rings.
    pub(crate) fn spliced_pair(client: &'a Client) -> (Self, Self) {
        let (mut near, mut far) = Self::pair(client);
        near.talk_until_spliced(&mut far);
        (near, far)
    }

    pub(crate) fn splice(&self) -> &Arc<Splice> {
        self.splice.as_ref().expect("the connection has been taken over")
    }

    /// Takes the next step towards a splice or away from it, if one is due.
    fn review(&mut self) {
        if let Some(splice) =
            self.splice.take_if(|splice| splice.wants_review() && splice.review(self.client))
        {
            splice.finish(self.client);
        } else if self.splice.is_none()
            && self.candidate.is_due()
            && self.candidate.review(self.client, self.socket.as_fd()) == Review::Ready
        {
            self.splice = self.candidate.take_over(Box::new(self.socket.try_clone().unwrap()));
            self.splice().begin(self.client);
        }
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<usize, Errno> {
        self.review();
        match &self.splice {
            Some(splice) => splice.try_send(&mut Unsent::new(bytes, &[]), 0, SendFlags::empty()),
            None => net::send(&self.socket, bytes, SendFlags::DONTWAIT)
                .inspect(|&count| self.candidate.note(self.socket.as_fd(), Direction::Out, count)),
        }
    }

    pub(crate) fn read(&mut self, room: &mut [u8]) -> Result<usize, Errno> {
        self.review();
        match &self.splice {
            Some(splice) => splice.try_receive(room, 0, ReadFlags::empty()),
            None => net::recv(&self.socket, room, RecvFlags::DONTWAIT)
                .map(|(count, _)| count)
                .inspect(|&count| self.candidate.note(self.socket.as_fd(), Direction::In, count)),
        }
    }

    /// Waits for some bytes, or for the end.
    pub(crate) fn await_read(&mut self, room: &mut [u8]) -> Result<usize, Errno> {
        eventually(|| Some(self.read(room)).filter(|&result| result != Err(Errno::AGAIN)))
    }

    /// Makes so many checked exchanges of a request and its reply.
    pub(crate) fn talk(&mut self, peer: &mut Self, exchanges: u8) {
        for number in 0..exchanges {
            self.tell(peer, number);
            peer.tell(self, !number);
        }
    }

    fn tell(&mut self, peer: &mut Self, byte: u8) {
        let mut room = [0; 2];
        assert_eq!(self.write(&[byte]), Ok(1));
        assert_eq!((peer.await_read(&mut room), room[0]), (Ok(1), byte));
    }

    /// Talks until a new splice has carried bytes both ways.
    pub(crate) fn talk_until_spliced(&mut self, peer: &mut Self) {
        let is_in_rings = |splice: &Arc<Splice>| {
            !splice.is_given_back() && splice.carried(Direction::In).min(splice.carried(Direction::Out)) != 0
        };
        eventually(|| {
            self.talk(peer, 1);
            self.splice.as_ref().is_some_and(is_in_rings).then_some(())
        });
    }

    pub(crate) fn close(self) {
        self.splice().leave(self.client, true);
    }
}
