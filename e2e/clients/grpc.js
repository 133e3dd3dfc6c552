// An application on etcd's gRPC API. Its folder has a user's Secret. e2e/src/application.rs has the protocol.

const fs = require("node:fs");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { Etcd3 } = require("etcd3");

const file = (name) => (fs.existsSync(name) ? fs.readFileSync(name) : undefined);
const connect = () =>
  new Etcd3({
    hosts: String(file("endpoints")).split(","),
    auth: { username: String(file("username")), password: String(file("password")) },
    credentials: file("ca.crt") && {
      rootCertificate: file("ca.crt"),
      certChain: file("tls.crt"),
      privateKey: file("tls.key"),
    },
    defaultCallOptions: () => ({ deadline: Date.now() + 5000 }),
  });
let client = connect();

async function serve({ key, value, seconds }) {
  const errors = [];
  const deadline = Date.now() + seconds * 1000;
  for (;;) {
    try {
      if (value === null) return { value: await client.get(key).string(), errors };
      await client.put(key).value(value);
      return { value, errors };
    } catch (error) {
      const text = String(error);
      errors.push(text);
      // etcd3 logs in again by itself only after "invalid auth token".
      if (text.includes("revision of auth store is old")) {
        client.close();
        client = connect();
      }
      if (text.includes("permission denied") || Date.now() > deadline) return { failure: text, errors };
      await sleep(200);
    }
  }
}

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await serve(JSON.parse(line))));
  }
  process.exit();
})();
