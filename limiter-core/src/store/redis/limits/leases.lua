-- Renews leases. This script is start.lua, buckets.lua and this file, and algorithms/lease.rs is the
-- other side. Its arguments are not those that start.lua describes.
--
-- KEYS     for each lease its bucket, and then the list of that bucket's leases
-- ARGV[1]  for each a RENEWAL struct: its quota as in an action, its id, how long it lasts, and the
--          tokens kept, returned and wanted
-- Reply    doubles: the time, then for each its tokens, those of other leases, and the two numbers of
--          the backlog
--
-- A list holds an id, tokens and an end for each lease. The tokens of one that has ended count as spent.
local RENEWAL, LEASE, LEASE_SIZE = '<dddddddd', '<ddd', 24
local min, max = math.min, math.max

-- Adds `tokens` to the backlog of key `k`, rounded towards a larger one.
local function add_tokens(k, action, tokens)
  local micros = tokens * action.interval
  add(k, floor(micros), math.ceil(micros % 1 * action.ticks), action.ticks)
end

local reply, at, action = { now }, 1, nil
for k = 1, #KEYS, 2 do
  local ticks, interval, room, id, lifetime, kept, returned, wanted
  ticks, interval, room, id, lifetime, kept, returned, wanted, at = unpack_struct(RENEWAL, ARGV[1], at)
  -- Only a request moves a bucket to another quota. A lease that is behind runs out under the stored one.
  local is_behind, value = false, stored[k] or ''
  if #value >= VALUE_SIZE then
    local _, _, _, own_interval, own_room = unpack_struct(VALUE, value)
    is_behind = (own_interval ~= interval or own_room ~= room)
      and own_interval > 0 and own_interval <= own_room and own_room <= MAX_BACKLOG
    if is_behind then interval, room = own_interval, own_room end
  end
  if not (action and action.interval == interval and action.room == room and action.ticks == ticks) then
    action = bucket_action(0, 0, ticks, interval, room, 0, 0, 0, 0)
  end
  wholes[k], parts[k] = open(k, action)

  local list, others, count, own, own_end, held_by_others, latest = stored[k + 1] or '', '', 0, 0, 0, 0, 0
  for start = 1, #list % LEASE_SIZE == 0 and #list or 0, LEASE_SIZE do
    local holder, tokens, ends = unpack_struct(LEASE, list, start)
    if ends > now and tokens > 0 and tokens <= MAX_HELD then
      if holder == id then
        own, own_end = tokens, min(ends, now + MAX_LEASE_TIME)
      else
        -- The clock may have stepped back.
        ends = min(ends, now + MAX_LEASE_TIME)
        others, count = others .. pack(LEASE, holder, tokens, ends), count + 1
        held_by_others, latest = held_by_others + tokens, max(latest, ends)
      end
    end
  end
  -- The list is right even where a replica of the first release has rewritten the bucket.
  held[k] = held_by_others + own
  wholes[k], parts[k] = above_held(k, action, wholes[k], parts[k])
  returned = min(returned, own)
  kept = min(kept, own - returned)
  -- A request may be waiting for the leases of an overdrawn bucket to end. None is then prolonged, and nothing
  -- goes back, which others could take at that request's turn.
  local is_overdrawn = paces[k] or wholes[k] > room
  add_tokens(k, action, is_overdrawn and 0 or -returned)

  -- Leases hold a tenth of the burst at most, and each leaves room for one more. The last tenth is never
  -- leased, and leases shrink as it comes near.
  local tenth = floor(room / interval / 10 + 0.001)
  local cap, spare = min(tenth, MAX_HELD), (room - wholes[k]) / interval - tenth
  local more = is_behind and 0 or floor(min(wanted - kept, cap / (count + 2) - kept, cap - held_by_others - kept, spare / 4))
  local tokens = kept + max(more, 0)
  if more > 0 then add_tokens(k, action, more) end
  if tokens > 0 then
    local ends = is_overdrawn and own_end or math.ceil((now + lifetime) / 1000) * 1000
    others, latest = others .. pack(LEASE, id, tokens, ends), max(latest, ends)
  end

  held[k], held_until[k], was_full[k] = held_by_others + tokens > 0 and held_by_others + tokens, latest, nil
  save_bucket(k)
  if others ~= '' then write(k + 1, others, latest) elseif list ~= '' then delete(k + 1) end
  local last = #reply
  reply[last + 1], reply[last + 2], reply[last + 3], reply[last + 4] = is_overdrawn and 0 or tokens, held_by_others, wholes[k], parts[k]
end
if deleted[1] then call('DEL', unpack(deleted)) end

return pack('<' .. string.rep('d', #reply), unpack(reply))
