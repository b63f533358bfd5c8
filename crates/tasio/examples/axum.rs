//! An axum server. Only one `use` line knows of tasio.
//!
//! ```sh
//! cargo run --features axum --example axum 127.0.0.1:3000
//! curl http://127.0.0.1:3000/hello/you
//! curl --data-binary @Cargo.toml http://127.0.0.1:3000/echo
//! ```

use std::{env, io};

use axum::Router;
use axum::body::Bytes;
use axum::extract::Path;
use axum::routing::{get, post};
use tasio::tokio::TcpListener;

#[tokio::main]
async fn main() -> io::Result<()> {
    let routes = Router::new()
        .route("/hello/{name}", get(async |Path(name): Path<String>| format!("Hello, {name}!\n")))
        .route("/echo", post(async |body: Bytes| body));
    let listener = TcpListener::bind(env::args().nth(1).unwrap_or("127.0.0.1:3000".into())).await?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, routes).await
}
