-- Looks ids up, for many requests as store/redis/client/shared_script.rs describes.
--
-- Turning a number into text takes Redis longer than the read that it is for, so the replica sends the
-- offsets as text, for the shape that it last saw.
--
-- KEYS   a filter's state and its table
-- ARGV   a REQUEST struct: whether to verify that the filter is ready even if it has the id; the table's bytes,
--        and its hashes or CUCKOO; the length of the rest. That is each bit's offset, or a BUCKETS struct: the
--        fingerprint, and the first and the last byte of both buckets.
-- Reply  a verdict or, if the table has another shape, its bytes and its hashes or CUCKOO
local REQUEST, BUCKETS, CUCKOO = '<BBI4BI2', 'c6ssss', 255
local requests, reply, count, at, next_key = ARGV[1], {}, 0, 1, 1

-- Whether the table has the id whose offsets are at `from` in `requests`.
local function has(t, from)
  local key = t.key
  if t.bloom then
    for _ = 1, t.hashes do
      local bit
      bit, from = unpack_struct('s', requests, from)
      if call('GETBIT', key, bit) == 0 then return false end
    end
    return true
  end
  local mark, first, last, other_first, other_last = unpack_struct(BUCKETS, requests, from)
  return position(call('GETRANGE', key, first, last), mark)
    or position(call('GETRANGE', key, other_first, other_last), mark)
end

-- The filter at hand. `verdict` is false once it is known to be ready.
local state, built_on, t, stored_bytes, stored_hashes, verdict
while at <= #requests do
  local keys, verifies, bytes, hashes, length, from = unpack_struct(REQUEST, requests, at)
  at, count = from + length, count + 1
  if keys > 0 then
    local label
    state = KEYS[next_key]
    label, built_on = unpack(read('HMGET', state, 'table', 'built_on') or {})
    t, verdict, next_key = open(KEYS[next_key + 1], label), nil, next_key + keys
    if t then stored_bytes, stored_hashes = t.bits / 8, t.bloom and t.hashes or CUCKOO end
  end
  if t and (bytes ~= stored_bytes or hashes ~= stored_hashes) then
    reply[count] = { stored_bytes, stored_hashes }
  else
    local found = t and has(t, from)
    -- "Maybe" is always safe, so it needs the server's identity only if the caller asks for that.
    local is_maybe = found and verifies == 0
    if verdict == nil and not is_maybe then verdict = unready(state, t, built_on) or false end
    reply[count] = is_maybe and MAYBE or verdict or (found and MAYBE or ABSENT)
  end
end
return reply
