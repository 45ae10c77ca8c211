// AWS's SDK for JavaScript, with nothing set but what the environment has. The argument is an empty bucket.

const assert = require("node:assert/strict");
const { randomBytes } = require("node:crypto");
const { Readable } = require("node:stream");
const sdk = require("@aws-sdk/client-s3");
const { Upload } = require("@aws-sdk/lib-storage");
const { getSignedUrl } = require("@aws-sdk/s3-request-presigner");

const Bucket = process.argv[2];
const s3 = new sdk.S3({ maxAttempts: 1 });
const data = randomBytes(11 << 20);

async function assertStored(Key, expected) {
  const response = await s3.getObject({ Bucket, Key });
  assert.ok(expected.equals(await response.Body.transformToByteArray()), Key);
}

async function putPresigned(command, body) {
  const url = await getSignedUrl(s3, command);
  assert.match(url, /x-amz-checksum-crc32=AAAAAA/);
  const response = await fetch(url, { method: "PUT", body });
  assert.equal(response.status, 200, await response.text());
  return response.headers.get("etag");
}

async function upload() {
  const small = data.subarray(0, 70000);
  await s3.putObject({ Bucket, Key: "a b+é(!)", Body: small, Metadata: { name: "Väinö" } });
  await assertStored("a b+é(!)", small);
  await s3.putObject({ Bucket, Key: "stream", Body: Readable.from([data]), ContentLength: data.length });
  await assertStored("stream", data);
  await new Upload({ client: s3, params: { Bucket, Key: "parts", Body: data } }).done();
  await assertStored("parts", data);
}

async function presign() {
  const body = Buffer.from("presigned");
  await putPresigned(new sdk.PutObjectCommand({ Bucket, Key: "url" }), body);
  const response = await fetch(await getSignedUrl(s3, new sdk.GetObjectCommand({ Bucket, Key: "url" })));
  assert.equal(await response.text(), "presigned");

  const where = { Bucket, Key: "url-parts" };
  const { UploadId } = await s3.createMultipartUpload(where);
  const ETag = await putPresigned(new sdk.UploadPartCommand({ ...where, UploadId, PartNumber: 1 }), body);
  await s3.completeMultipartUpload({ ...where, UploadId, MultipartUpload: { Parts: [{ PartNumber: 1, ETag }] } });
  await assertStored("url-parts", body);
}

async function listAndDelete() {
  const keys = [];
  for await (const page of sdk.paginateListObjectsV2({ client: s3, pageSize: 2 }, { Bucket })) {
    keys.push(...page.Contents.map((entry) => entry.Key));
  }
  assert.deepEqual(keys, ["a b+é(!)", "parts", "stream", "url", "url-parts"]);
  await s3.deleteObjects({ Bucket, Delete: { Objects: keys.slice(1).map((Key) => ({ Key })) } });
  await assert.rejects(s3.getObject({ Bucket, Key: "url" }), { name: "NoSuchKey", Key: "url" });
}

upload().then(presign).then(listAndDelete);
