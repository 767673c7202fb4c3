// Numbers as people read them.

export const NONE = "–";

const formats = [0, 1].map(
  (digits) => new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);

export const count = (value) => formats[0].format(value);
export const amount = (value) => formats[value > 0 && value < 100 ? 1 : 0].format(value);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${count(100 * share)}%`);

export function duration(seconds) {
  if (seconds < 1e-3) return `${count(seconds * 1e6)} µs`;
  return seconds < 1 ? `${amount(seconds * 1e3)} ms` : `${amount(seconds)} s`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${amount(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
