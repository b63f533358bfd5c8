//! HTTP/1.1 (RFC 9110 and RFC 9112): from a request's head to its answer.

mod caching;
mod conditions;
mod cors;
mod media;
mod range;
mod request;
mod response;
mod target;

use std::path::PathBuf;
use std::time::SystemTime;

use rustix::io::Errno;

pub use self::caching::CacheRule;
use self::conditions::Validators;
pub use self::cors::Origin;
use self::cors::Permission;
use self::range::Selection;
pub(crate) use self::request::{Request, first_line};
use self::response::{Head, ReplyOptions};
pub(crate) use self::response::{Response, Status};
use crate::files::OpenFile;
use crate::{Config, names};

/// A request, with all that its response depends on but the file.
pub(crate) struct Exchange<'a> {
    request: &'a Request<'a>,
    config: &'a Config,
    options: ReplyOptions,
    permission: Permission<'a>,
    now: SystemTime,
}

/// What a request needs.
pub(crate) enum Route {
    File(PathBuf),
    Answered(Response),
}

impl<'a> Exchange<'a> {
    /// With `is_last` the connection ends after it, whatever the client would like.
    pub(crate) fn new(request: &'a Request<'a>, config: &'a Config, is_last: bool) -> Self {
        let mut options = request.options();
        options.is_last |= is_last;
        let permission = Permission::of(request, &config.cors);
        Self { request, config, options, permission, now: SystemTime::now() }
    }

    fn head(&self, status: Status) -> Head {
        self.permission.add_to(Head::new(status, self.options, self.now))
    }

    pub(crate) fn route(&self) -> Route {
        let has_cors = !self.config.cors.is_empty();
        let allowed = if has_cors { "GET, HEAD, OPTIONS" } else { "GET, HEAD" };
        Route::Answered(match (self.request.method, target::path_of(self.request.target)) {
            (_, Ok(path)) if names::is_hidden(&path) => self.head(Status::NOT_FOUND).explained(),
            ("GET" | "HEAD", Ok(path)) => return Route::File(path),
            ("GET" | "HEAD", Err(status)) => self.head(status).explained(),
            ("OPTIONS", _) if has_cors => {
                let head = self.head(Status::NO_CONTENT).field("Allow", allowed);
                self.permission.add_to_preflight(head, self.request).alone()
            }
            _ => self.head(Status::METHOD_NOT_ALLOWED).field("Allow", allowed).explained(),
        })
    }

    /// Answers with the outcome of opening the file that it was [routed](Self::route) to.
    pub(crate) fn answer(&self, opened: Result<OpenFile, Errno>) -> Response {
        match opened {
            Ok(file) => self.answer_with(file),
            Err(error) => self.head(status_for(error)).explained(),
        }
    }

    fn answer_with(&self, file: OpenFile) -> Response {
        let request = self.request;
        let validators = Validators::of(file.version, self.now);
        let len = file.version.len;
        let extension = media::extension_of(&file.path);
        let media_type = media::type_of(&extension);
        let age = self.now.duration_since(validators.modified.into()).unwrap_or_default();
        let caching = caching::control_for(&self.config.cache_control, &extension, media_type, len, age);
        let head = |status| {
            self.head(status).field("ETag", &validators.tag).field("Last-Modified", validators.modified)
        };
        match validators.check(request) {
            Ok(()) => {}
            Err(Status::NOT_MODIFIED) => {
                return head(Status::NOT_MODIFIED).field_if("Cache-Control", caching).alone();
            }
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
        head.field_if("Cache-Control", caching)
            .field("Accept-Ranges", "bytes")
            .field("Content-Type", media_type)
            .before(file, range)
    }
}

fn status_for(error: Errno) -> Status {
    match error {
        Errno::NOENT => Status::NOT_FOUND,
        Errno::ACCESS | Errno::PERM => Status::FORBIDDEN,
        _ => {
            tracing::warn!("cannot open a file: {}", std::io::Error::from(error));
            let is_passing =
                matches!(error, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN | Errno::TIMEDOUT);
            if is_passing { Status::UNAVAILABLE } else { Status::INTERNAL_ERROR }
        }
    }
}
