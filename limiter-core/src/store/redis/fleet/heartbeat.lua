-- Signs replicas in and out, and counts them. Replicas that enforce the same limits form a group,
-- so the work depends on the number of groups and not on the number of limits.
--
-- KEYS[1]  the directory: `GROUP:MILLISECONDS` for each group, with the time of its last renewal
-- KEYS     then two for each group: a sorted set of its replicas, scored by the millisecond of their
--          last heartbeat, and the names of its limits
-- KEYS     then any number of per-limit sets, in which replicas of the first release count each other
-- ARGV[1]  the milliseconds of silence after which a replica is no longer counted
-- ARGV[2]  the number of groups
-- ARGV[3]  the replicas to add to the per-limit sets. Lists are separated by spaces.
-- ARGV     then five for each group: its id, the replicas that sign in, those that sign out, the
--          names to store if any, and 1 if the stored names are wanted
-- Reply    the groups in the directory; the given replicas that were signed in before; for each
--          group its size, its names if wanted, and 1 if they must be stored again; and the size
--          of each per-limit set
local LIFETIME_SECONDS, RENEW_AFTER_MILLIS = 10, 4000
local call = redis.call
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function text(number) return string.format('%d', number) end
local function words(list) return string.gmatch(list, '%S+') end
local function renew(key) return call('EXPIRE', key, LIFETIME_SECONDS) == 1 end
local function prune(key, from, to) call('ZREMRANGEBYSCORE', key, from, to) end

local directory, changed = {}, false
for id, renewed in string.gmatch(call('MGET', KEYS[1])[1] or '', '(%x+):(%d+)') do
  if math.abs(now - renewed) < LIFETIME_SECONDS * 1000 then directory[id] = tonumber(renewed) end
end

local found, groups = {}, {}
for index = 1, tonumber(ARGV[2]) do
  local members, limits = KEYS[2 * index], KEYS[2 * index + 1]
  local id, signing_in, signing_out, names, wanted = unpack(ARGV, 5 * index - 1, 5 * index + 3)
  local age = directory[id] and now - directory[id]
  local due = signing_in ~= '' and (names ~= '' or not age or age < 0 or age > RENEW_AFTER_MILLIS)
  -- Renewing before the write as well means that an ACL which forbids it leaves no key behind.
  if due then renew(members) end
  for replica in words(signing_in) do
    if call('ZADD', members, text(now), replica) == 0 then
      found[#found + 1] = replica
    else
      due = true
    end
  end
  for replica in words(signing_out) do
    if call('ZADD', members, 'XX', 'CH', 0, replica) == 1 then found[#found + 1] = replica end
  end
  local names_lost = false
  if due then
    renew(members)
    if names == '' then
      names_lost = not renew(limits)
    else
      call('SETEX', limits, LIFETIME_SECONDS, names)
    end
    -- Scores in the future date from before the clock stepped back.
    prune(members, '(' .. text(now), '+inf')
    directory[id], changed = now, true
  end
  prune(members, '-inf', '(' .. text(now - ARGV[1]))
  local size = call('ZCARD', members)
  if size == 0 and directory[id] then directory[id], changed = nil, true end
  groups[index] = { size, wanted == '1' and call('MGET', limits)[1] or '', names_lost and 1 or 0 }
end

local ids, entries = {}, {}
for id, renewed in pairs(directory) do
  ids[#ids + 1], entries[#entries + 1] = id, id .. ':' .. text(renewed)
end
if changed then call('SETEX', KEYS[1], LIFETIME_SECONDS, table.concat(entries, ' ')) end

-- A per-limit set is never created or renewed here, so it expires after its last older replica.
local per_limit = {}
for index = 2 * ARGV[2] + 2, #KEYS do
  local size = call('ZCARD', KEYS[index])
  if size > 0 then
    for replica in words(ARGV[3]) do size = size + call('ZADD', KEYS[index], time[1], replica) end
  end
  per_limit[#per_limit + 1] = size
end
return { ids, found, groups, per_limit }
