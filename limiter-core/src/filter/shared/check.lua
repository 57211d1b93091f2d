-- Looks ids up, for many requests as store/redis/client/shared_script.rs describes.
--
-- KEYS  a filter's state and its table
-- ARGV  a REQUEST struct: the id, and whether to verify that the filter is ready even if it has the id
local REQUEST = '<Bc12B'
local requests, reply, count, at, next_key = ARGV[1], {}, 0, 1, 1
-- The filter at hand. `verdict` is false once it is known to be ready.
local state, built_on, t, verdict
while at <= #requests do
  local keys, id, verifies
  keys, id, verifies, at = unpack_struct(REQUEST, requests, at)
  if keys > 0 then
    local label
    state = KEYS[next_key]
    label, built_on = unpack(read('HMGET', state, 'table', 'built_on') or {})
    t, verdict, next_key = open(KEYS[next_key + 1], label), nil, next_key + keys
  end
  local found = t and contains(t, id)
  -- "Maybe" is always safe, so it needs the server's identity only if the caller asks for that.
  local is_maybe = found and verifies == 0
  if verdict == nil and not is_maybe then verdict = unready(state, t, built_on) or false end
  count = count + 1
  reply[count] = is_maybe and MAYBE or verdict or (found and MAYBE or ABSENT)
end
return reply
