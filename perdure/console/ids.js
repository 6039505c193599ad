/** Like the server's own ids, one that a person can recognise in the Temporal UI. */
export function newId(message = "") {
  const words = message.slice(0, 200).toLowerCase().split(/\s+/);
  const random = [...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0"));
  return [...words.filter((word) => /^[a-z]{1,12}$/.test(word)).slice(0, 4), random.join("")].join("-");
}
