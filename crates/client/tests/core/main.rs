//! The socket logic that both adapters share, against a real service on a thread of the test.

mod calls;
mod ends;
mod epoll;
mod opening;
mod splicing;
mod support;
