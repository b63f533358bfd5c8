// Echoes messages of a fixed size to one client. Usage: node_echo.js PORT SIZE
const net = require("node:net");

const [port, size] = process.argv.slice(-2).map(Number);

const server = net.createServer({ noDelay: true }, (socket) => {
  let chunks = [];
  let held = 0;
  socket.on("data", (chunk) => {
    chunks.push(chunk);
    held += chunk.length;
    while (held >= size) {
      const all = Buffer.concat(chunks, held);
      socket.write(all.subarray(0, size));
      chunks = [all.subarray(size)];
      held -= size;
    }
  });
  socket.on("close", () => server.close());
});
server.listen(port, "127.0.0.1");
