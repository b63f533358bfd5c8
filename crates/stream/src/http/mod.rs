//! HTTP/1.1 (RFC 9110 and RFC 9112): from a request's head to its answer.

mod conditions;
mod media;
mod range;
mod request;
mod response;
mod target;

use std::time::SystemTime;

use rustix::io::Errno;

use self::conditions::Validators;
use self::range::Selection;
pub(crate) use self::request::Request;
use self::response::Head;
pub(crate) use self::response::{Response, Status};
use crate::files::{OpenFile, RootDirectory};
use crate::names;

pub(crate) fn answer(request: &Request<'_>, files: &RootDirectory, now: SystemTime) -> Response {
    let head = |status| Head::new(status, request.options(), now);
    let path = target::path_of(request.target);
    if path.as_deref().is_ok_and(names::is_hidden) {
        return head(Status::NOT_FOUND).explained();
    }
    if !matches!(request.method, "GET" | "HEAD") {
        return head(Status::METHOD_NOT_ALLOWED).field("Allow", "GET, HEAD").explained();
    }
    match path.and_then(|path| files.open(path).map_err(status_for)) {
        Ok(file) => answer_with(file, request, now),
        Err(status) => head(status).explained(),
    }
}

fn answer_with(file: OpenFile, request: &Request<'_>, now: SystemTime) -> Response {
    let validators = Validators::of(file.version, now);
    let len = file.version.len;
    let head = |status| {
        Head::new(status, request.options(), now)
            .field("ETag", &validators.tag)
            .field("Last-Modified", validators.modified)
    };
    match validators.check(request) {
        Ok(()) => {}
        Err(Status::NOT_MODIFIED) => return head(Status::NOT_MODIFIED).alone(),
        Err(status) => return head(status).explained(),
    }
    let asked =
        request.field("range").filter(|_| request.method == "GET" && validators.allows_range(request));
    let (head, range) = match asked.map_or(Selection::Whole, |ranges| range::select(ranges, len)) {
        Selection::Whole => (head(Status::OK), 0..len),
        Selection::Part(range) => {
            let place = format!("bytes {}-{}/{len}", range.start, range.end - 1);
            (head(Status::PARTIAL).field("Content-Range", place), range)
        }
        Selection::Nothing => {
            let place = format!("bytes */{len}");
            return head(Status::UNSATISFIABLE).field("Content-Range", place).explained();
        }
    };
    head.field("Accept-Ranges", "bytes").field("Content-Type", media::type_of(&file.path)).before(file, range)
}

fn status_for(error: Errno) -> Status {
    match error {
        Errno::NOENT => Status::NOT_FOUND,
        Errno::ACCESS | Errno::PERM => Status::FORBIDDEN,
        _ => {
            tracing::warn!("cannot open a file: {}", std::io::Error::from(error));
            let is_passing = matches!(error, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN);
            if is_passing { Status::UNAVAILABLE } else { Status::INTERNAL_ERROR }
        }
    }
}
