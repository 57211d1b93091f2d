-- The stream KEYS[1] lists the stripes of keys that have changed.
-- With ARGV[1] = 'add', adds the stripe ARGV[2]. Otherwise replies with the id of the last entry
-- after the id ARGV[2], and the stripes up to it.
if ARGV[1] == 'add' then
  redis.call('XADD', KEYS[1], 'MAXLEN', '~', '4096', '*', 's', ARGV[2])
  return redis.call('PEXPIRE', KEYS[1], '60000')
end
local last, stripes = ARGV[2], {}
for index, entry in ipairs(redis.call('XRANGE', KEYS[1], '(' .. last, '+', 'COUNT', '1024')) do
  last, stripes[index] = entry[1], entry[2][2]
end
return { last, stripes }
