// minio-js, at the endpoint and with the keys that the environment has. The argument is an empty bucket.

const assert = require("node:assert/strict");
const { randomBytes } = require("node:crypto");
const { Readable } = require("node:stream");
const { buffer } = require("node:stream/consumers");
const minio = require("minio");

const bucket = process.argv[2];
const endpoint = new URL(process.env.AWS_ENDPOINT_URL);
const client = new minio.Client({
  endPoint: endpoint.hostname,
  port: Number(endpoint.port),
  useSSL: false,
  accessKey: process.env.AWS_ACCESS_KEY_ID,
  secretKey: process.env.AWS_SECRET_ACCESS_KEY,
  partSize: 5 << 20,
});

async function main() {
  const data = randomBytes(11 << 20);
  await client.putObject(bucket, "a b+é", data, data.length, { name: "Väinö" });
  assert.ok(data.equals(await buffer(await client.getObject(bucket, "a b+é"))));

  // A stream of unknown length goes in parts. So many ids in a row include some whose hex digits are all decimal.
  const keys = Array.from({ length: 20 }, (_, index) => `stream-${100 + index}`);
  for (const key of keys) {
    const { etag } = await client.putObject(bucket, key, Readable.from([Buffer.from(key)]));
    assert.match(etag, /-1$/);
  }
  const response = await fetch(await client.presignedGetObject(bucket, keys[0]));
  assert.equal(await response.text(), keys[0]);

  const listed = await client.listObjectsV2(bucket, "stream-", true).toArray();
  assert.deepEqual(listed.map((entry) => entry.name), keys);
  await client.removeObjects(bucket, keys);
}

main();
